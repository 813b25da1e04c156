"""`ParzenDensity` and `ParzenClassifier` behave as any module does."""

import copy
import io
import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle

STATES = Path(__file__).parent / "states"


def elaborate(n=9, **options):
    bandwidth = tp.Bandwidth(
        scale_tril=torch.tensor([[0.3, 0], [0.1, 0.2]]), per_sample=1 + torch.rand(n)
    )
    options |= {"weights": torch.rand(n), "bounds": (0, 1), "periodic": [True, False]}
    layer = tp.nn.ParzenDensity(
        torch.rand(n, 2), bandwidth, learn_samples=True, learn_weights=True, **options
    )
    train(layer, torch.optim.Adam(layer.parameters(), 0.05), 3)
    return layer


def train(layer, optimiser, steps):
    def closure():
        optimiser.zero_grad()
        loss = -layer.loo_log_density().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimiser.step(closure)


@pytest.mark.parametrize("structure", ["scalar", "diagonal", "full", "covariance"])
@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda p: torch.optim.Adam(p, 0.03), 250),
        (lambda p: torch.optim.SGD(p, 0.5), 250),
        (lambda p: torch.optim.LBFGS(p, line_search_fn="strong_wolfe"), 2),
    ],
    ids=["Adam", "SGD", "LBFGS"],
)
def test_any_optimiser_finds_the_learned_bandwidth(structure, make, steps):
    samples = torch.randn(80, 2).double() * 1e4
    layer = tp.nn.ParzenDensity(samples, structure=structure)
    train(layer, make(layer.parameters()), steps)
    best = tp.learn_bandwidth(samples, structure=structure, robust=False)
    assert_close(layer.loo_log_density().mean(), best.log_likelihood, atol=1e-4, rtol=0)


def test_samples_and_weights_are_learned_on_a_copy():
    samples, target = torch.randn(20, 1), 0.3 * torch.randn(200, 1) + 2
    before = samples.clone()
    layer = tp.nn.ParzenDensity(samples, learn_samples=True, learn_weights=True)
    optimiser = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(100):
        optimiser.zero_grad()
        (-layer(target).mean()).backward()
        optimiser.step()
    assert layer.distribution().mean.item() == pytest.approx(2, abs=0.1)
    assert torch.equal(samples, before)


@pytest.mark.parametrize("kernel", oracle.FLAT)
def test_a_counting_kernel_says_why_it_cannot_learn(kernel):
    with pytest.raises(ValueError, match="no gradient"):
        tp.nn.ParzenDensity([0, 1], kernel=kernel)
    assert not list(tp.nn.ParzenDensity([0, 1], kernel=kernel, learn_bandwidth=False).parameters())


def test_inside_a_network():
    network = nn.Sequential(nn.Linear(5, 2), tp.nn.ParzenDensity(torch.randn(9, 2), 0.5))
    network(torch.randn(4, 3, 5)).sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in network.parameters())
    assert "samples=(9, 2), kernel='gaussian', Bandwidth(scale=[0.5, 0.5])" in repr(network)


@pytest.mark.parametrize(
    "make",
    [
        elaborate,
        lambda: tp.nn.ParzenClassifier(torch.rand(12, 2), list("abc") * 4),
        lambda: tp.Parzen(torch.rand(9, 2)).log_prob,
    ],
)
def test_copies_score_alike(make):
    original, x = make(), torch.rand(5, 2)
    for duplicate in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert torch.equal(duplicate(x), original(x))


def test_moving_converts_every_tensor():
    layer, x = tp.nn.ParzenDensity(torch.rand(9, 2), weights=torch.rand(9)), torch.rand(5, 2)
    single = layer(x)
    assert_close(layer.to(torch.float64)(x), single.double(), atol=1e-5, rtol=0)
    assert_close(layer.bfloat16()(x), single.double(), atol=1e-5, rtol=0)
    assert all(tensor.is_meta for tensor in layer.to("meta").state_dict().values())


def through_torch(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "store", [through_torch, lambda state: safetensors.torch.load(safetensors.torch.save(state))]
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_loads_whole_into_a_module_of_another_size(store, assign):
    x, mine = torch.rand(5, 2), torch.rand(4, 2)
    kept, plain = mine.clone(), tp.nn.ParzenDensity(torch.rand(30, 2), 0.2)
    for source, target in [
        (elaborate(), tp.nn.ParzenDensity(mine)),
        (plain, elaborate()),
        (elaborate(), elaborate(5)),
    ]:
        optimiser = torch.optim.SGD(target.parameters(), 0.1)
        nn.Sequential(target).load_state_dict(
            store(nn.Sequential(source).state_dict()), assign=assign
        )
        assert_close(target(x), source(x))
        train(target, optimiser, 1)
        assert not torch.equal(target(x), source(x))
    assert torch.equal(mine, kept)


@pytest.mark.parametrize(
    ("d", "kernel", "cause"), [(3, "gaussian", "2 features"), (2, "tricube", "gaussian kernel")]
)
def test_a_state_of_another_kernel_or_dimension_is_refused(d, kernel, cause):
    layer, x = tp.nn.ParzenDensity(torch.rand(5, d), 2, kernel=kernel), torch.rand(3, d)
    before = layer(x)
    with pytest.raises(RuntimeError, match=cause):
        layer.load_state_dict(elaborate().state_dict())
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("name", ["density", "classifier"])
def test_states_of_format_1_still_load(name):
    """These files are never regenerated."""
    rows = torch.rand(4, 2)
    module = (
        tp.nn.ParzenDensity(rows)
        if name == "density"
        else tp.nn.ParzenClassifier(rows, [0, 0, 1, 1], 1)
    )
    module.load_state_dict(safetensors.torch.load_file(STATES / f"{name}-1.safetensors"))
    record = json.loads((STATES / "scores-1.json").read_text())
    assert_close(module(record["queries"]), torch.tensor(record[name]), atol=1e-4, rtol=1e-5)


def test_posteriors_follow_bayes_rule():
    samples, x, weights = (
        torch.randn(30, 2).double(),
        torch.randn(5, 2).double(),
        torch.rand(30).double(),
    )
    labels, scale = torch.arange(30) % 3 * 10, torch.tensor([0.5, 0.7]).double()
    terms = oracle.log_kernels(x, samples, scale=scale).exp() * weights
    joint = torch.stack([terms[:, labels == label].sum(1) for label in (0, 10, 20)], 1)
    classifier = tp.nn.ParzenClassifier(samples, labels, scale, weights=weights)
    assert classifier.classes == [0, 10, 20]
    assert_close(classifier(x), joint.log().log_softmax(1))


@pytest.mark.parametrize("bandwidth", ["learn", "scott"])
@pytest.mark.parametrize("structure", [None, "scalar", "full", "covariance"])
def test_a_class_of_one_row_or_with_a_constant_column(bandwidth, structure):
    samples = torch.cat([torch.randn(20, 3), torch.randn(20, 3) + 6, torch.full((1, 3), -7.0)])
    samples[:20, 1], samples[:, 2] = 0, 5
    labels = torch.tensor([0] * 20 + [1] * 20 + [2])
    classifier = tp.nn.ParzenClassifier(samples, labels, bandwidth, structure=structure)
    assert torch.equal(classifier(samples + 0.05).argmax(1), labels)


def test_cross_entropy_trains_the_classifier_further():
    samples = torch.randn(200, 3)
    labels = (samples[:, 0] > 0).long()
    classifier = tp.nn.ParzenClassifier(samples[:100], labels[:100])
    optimiser, losses = torch.optim.Adam(classifier.parameters(), 0.05), []
    for _ in range(30):
        optimiser.zero_grad()
        (loss := nn.functional.nll_loss(classifier(samples[100:]), labels[100:])).backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]


def test_priors_by_label():
    classifier = tp.nn.ParzenClassifier([0, 1], ["a", "b"], 1, priors={"b": 3, "a": 1})
    assert classifier(0.5).exp().tolist() == pytest.approx([0.25, 0.75])
