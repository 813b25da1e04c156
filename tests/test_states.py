"""Saved states: their formats, averages, parts and refusals."""

import copy
import json
import math
import random
import re
import zlib
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from tests.states import make
from tests.test_modules import STATES, through_torch

Density, Classifier = tp.nn.ParzenDensity, tp.nn.ParzenClassifier
kinds = cache(make.kinds)


def blank_like(module):
    """It shares only the kernel and the numbers of features and classes."""
    if isinstance(module, Classifier):
        count = len(module.classes)
        return Classifier(
            torch.rand(count, module.densities[0].samples.shape[-1]), range(count), 1.0
        )
    rows = torch.rand(3, module.samples.shape[-1], dtype=module.samples.dtype)
    return Density(rows, 1.0, kernel=module.kernel)


def mean(*states, shares=None):
    shares = shares or [1] * len(states)
    return {
        key: sum(share * x[key] for share, x in zip(shares, states, strict=True)) / sum(shares)
        for key in states[0]
    }


def assert_refused(module, state, cause, **options):
    before, parameters = copy.deepcopy(module.state_dict()), list(module.parameters())
    with pytest.raises(RuntimeError, match=cause):
        module.load_state_dict(state, **options)
    assert_close(module.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert list(map(id, module.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("number", [1, 2])
def test_each_format_loads_whole(number):
    saved = safetensors.torch.load_file(STATES / f"kinds-{number}.safetensors")
    for name in {key.split("/")[0] for key in saved}:
        (made, queries), prefix = kinds()[name], f"{name}/state/"
        state = {key.removeprefix(prefix): x for key, x in saved.items() if key.startswith(prefix)}
        module, again = blank_like(made), blank_like(made)
        module.load_state_dict(state)
        again.load_state_dict(through_torch(mean(*[module.state_dict()] * 3)))
        for loaded in (module, again):
            assert_close(loaded(queries), saved[f"{name}/scores"])
            assert getattr(loaded, "classes", None) == getattr(made, "classes", None)
        if number == 2:  # if this fails, the format has changed: see tests/states/make.py
            assert_close(module.state_dict(), state, rtol=0, atol=0)


def test_an_average_of_format_1_says_what_to_do():
    state = safetensors.torch.load_file(STATES / "density-1.safetensors")
    assert_refused(Density(torch.rand(3, 2)), mean(state, state, state), "format 1.*averaging")


def moving_average(state):
    average = state
    for _ in range(50):
        average = mean(average, state, shares=[0.999, 0.001])
    return average


@pytest.mark.parametrize(
    ("arithmetic", "tolerance"),
    [
        (lambda s: mean(s, s, s, shares=[31_007, 0.3, 1e6]), 1e-5),
        (moving_average, 1e-4),
        (lambda s: mean(*[{key: x.half() for key, x in s.items()}] * 3), 0.1),
        (lambda s: mean(*[{key: x.bfloat16() for key, x in s.items()}] * 3, shares=[1, 2, 4]), 1),
    ],
    ids=["weighted", "moving", "float16", "bfloat16"],
)
def test_a_state_survives_arithmetic(arithmetic, tolerance):
    for source, queries in kinds().values():
        module = blank_like(source)
        module.load_state_dict(arithmetic(source.state_dict()))
        assert_close(module(queries), source(queries), atol=tolerance, rtol=0)
        for key, value in source.state_dict().items():
            assert not key.endswith("settings") or torch.equal(module.state_dict()[key], value)


ROWS = torch.linspace(0.1, 0.9, 12).view(6, 2)
UNLIKE = {
    "bounds": lambda k: Density(ROWS, 0.3, bounds=(0, 1 + 2 * k)),
    "columns": lambda k: Density(make.frame(ROWS, ["ab", "ba"][k]), 0.3),
    "kernel": lambda k: Density(ROWS, 2.0, kernel=["gaussian", "tricube"][k]),
    "classes": lambda k: Classifier(ROWS, [0, 1 + 2 * k] * 3, 0.3),
}


@pytest.mark.parametrize("share", [1, 1e-9])
@pytest.mark.parametrize("setting", UNLIKE)
def test_an_average_of_unlike_states_is_refused(setting, share):
    one, other = UNLIKE[setting](0), UNLIKE[setting](1)
    mixed = mean(one.state_dict(), other.state_dict(), shares=[1, share])
    assert_refused(one, mixed, "average of modules that differ")


@pytest.mark.parametrize("columns", [[7, 3], [("a", 1), ("a", 2)], np.arange(2).astype("M8[D]")])
def test_names_that_are_not_strings_survive(columns):
    rows = make.frame(ROWS, columns)
    source = Density(rows, [0.1, 0.5])
    layer = Density(rows if isinstance(columns, np.ndarray) else ROWS, bounds=(0, 1))
    layer.load_state_dict(source.state_dict())
    assert_close(layer(rows.iloc[:, ::-1]), source(ROWS))


def test_the_format_is_as_documented():
    layer = Density(ROWS, 0.3)
    data = np.packbits(layer.settings.numpy() != 0, bitorder="little").tobytes()
    record = json.loads(data[8:].rstrip(b"\0"))
    assert (record["format"], record["kernel"]) == (2, "gaussian")
    text = json.dumps(record | {"format": 3}).encode()
    checks = np.array([zlib.crc32(text), ~zlib.crc32(text) & 2**32 - 1], "<u4").tobytes()
    bits = np.unpackbits(np.frombuffer((checks + text).ljust(256, b"\0"), "u1"), bitorder="little")
    assert_refused(layer, layer.state_dict() | {"settings": torch.tensor(bits)}, "3; upgrade")


def test_the_kernel_that_is_saved_is_the_one_that_is_used():
    layer, x = Density(ROWS.double(), 2.0), torch.rand(3, 2).double()
    layer.kernel = "tricube"
    other = Density(ROWS.double(), 1.0, kernel="tricube")
    other.load_state_dict(layer.state_dict())
    expected = oracle.log_density(x, ROWS.double(), "tricube", scale=torch.tensor(2.0).double())
    assert_close((layer(x), other(x)), (expected, expected))
    with pytest.raises(ValueError, match="no gradient"):
        layer.kernel = "tophat"


@pytest.mark.parametrize("name", ["everything", "classes"])
def test_only_the_parameters_load_and_hooks_run(name):
    source, queries = copy.deepcopy(kinds()[name])
    module, calls = copy.deepcopy(source), []
    with torch.no_grad():
        for parameter in source.parameters():
            parameter += 0.1

    def rename(module, state, prefix, *_):
        calls.append("before")
        state.update({key.removesuffix("!"): state.pop(key) for key in list(state)})

    module.register_load_state_dict_pre_hook(rename)
    module.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    state = {f"{key}!": x for key, x in source.named_parameters()}
    keys = module.load_state_dict(state, strict=False)
    saved_buffers = dict(module.named_buffers()).keys() & module.state_dict().keys()
    assert set(keys.missing_keys) == saved_buffers and not keys.unexpected_keys
    assert calls == ["before", "after"] and torch.equal(module(queries), source(queries))


@pytest.mark.parametrize("assign", [False, True])
def test_a_refused_state_changes_nothing(assign):
    rows, x = torch.rand(9, 2), torch.rand(3, 2)
    classifier = Classifier(ROWS, list("ab") * 3, 0.3)
    before = classifier(x)
    good = Classifier(rows, list("xyy") * 3, [0.5, 0.2]).state_dict()
    for state, cause in [
        (Classifier(torch.rand(9, 3), list("xyy") * 3, 1).state_dict(), "3 features"),
        (Classifier(rows, list("xyz") * 3, 1).state_dict(), "3 classes"),
        (good | {"densities.1.samples": rows * math.nan}, "densities.1.*finite"),
        (good | {"log_priors": torch.zeros(3)}, "log_priors"),
    ]:
        assert_refused(classifier, state, cause, assign=assign)
        inside = {f"0.{key}": value for key, value in state.items()}
        assert_refused(nn.Sequential(classifier), inside, cause, assign=assign)
    kept = copy.deepcopy(good)
    assert_refused(classifier, good | {"stray": x}, "Unexpected.*stray", assign=assign)
    assert_close(good, kept)
    assert classifier.classes == ["a", "b"] and torch.equal(classifier(x), before)


def test_a_matrix_without_its_settings_is_not_taken_for_a_batch():
    state = dict(Density(ROWS, structure="full").named_parameters())
    assert_refused(Density(ROWS), state, "without its settings", strict=False)


def test_lost_weights_are_missed():
    state = Density(ROWS, weights=torch.rand(6)).state_dict()
    del state["log_weights"]
    assert_refused(Density(ROWS), state, "Missing.*log_weights")


def test_rows_that_disagree_raise():
    layer, many = Density(torch.randn(500, 2), weights=torch.rand(500)), torch.zeros(10**6, 2)
    assert_refused(layer, layer.state_dict() | {"samples": many}, "log_weights.*1000000 samples")
    layer.samples = many
    for call in (lambda: layer(ROWS), layer.loo_log_density, layer.distribution):
        with pytest.raises(ValueError, match=r"log_weights has shape \(500,\).*1000000 samples"):
            call()
    assert "log_weights has shape" in repr(layer)


def test_no_precision_is_dropped():
    rows = torch.randn(50, 1).double()
    wide, layer = Density(1e8 + rows, 0.5), Density(torch.rand(3, 1))
    assert_refused(layer, wide.state_dict(), r"float64.*\.double\(\)")
    assert_refused(layer, Density(rows.float().double(), 1e-60).state_dict(), "float64")
    layer.load_state_dict(Density(rows, 0.5).state_dict())  # here rounding changes no score
    expected = oracle.log_density(rows, rows, scale=torch.tensor(0.5).double())
    assert_close(layer(rows.float()), expected.float())
    layer.load_state_dict(wide.state_dict(), assign=True)
    assert_close(layer(1e8 + rows), expected, atol=1e-6, rtol=0)


def test_a_parameter_takes_another_size_while_a_graph_is_alive():
    layer = Density(ROWS, learn_samples=True)
    earlier = layer(ROWS)
    with torch.inference_mode():
        layer.load_state_dict(Density(torch.rand(9, 2), weights=torch.rand(9)).state_dict())
    layer(ROWS).sum().backward()
    assert layer.samples.grad.shape == (9, 2) and earlier.requires_grad


def spoilt(value, draw):
    changes = [
        lambda: value[..., 1:],
        lambda: value[1:],
        lambda: value[:0],
        lambda: value[:1],
        lambda: value[0],
        lambda: value[None],
        lambda: value[..., None],
        lambda: torch.cat([value] * 40),
        lambda: torch.stack([value, value]),
        lambda: value[:1].expand_as(value),
        lambda: value.flip(0),
        lambda: value.to(draw.choice([torch.float64, torch.half, torch.long, torch.cfloat])),
        lambda: value * draw.choice([-1, 0, 2]),
        lambda: value.index_fill(0, torch.tensor(0), draw.choice([math.nan, math.inf, -math.inf])),
        lambda: None,
    ]
    return None if value is None or not value.ndim or not value.numel() else draw.choice(changes)()


def by_the_book(module, x):
    """From the module's present tensors, as the docs describe them."""
    if isinstance(module, Classifier):
        joint = torch.stack([by_the_book(density, x) for density in module.densities], -1)
        return (joint + module.log_priors.double().exp().log()).log_softmax(-1)
    held = {key: value.real.double() for key, value in module.state_dict().items()}
    samples, start, raw = held["samples"], held["start"], held["raw_bandwidth"]
    zeros = samples.new_zeros(samples.shape[-2])
    logs = held.get("log_weights", zeros) + held.get("log_weight_offsets", zeros)
    if module.structure == "full":
        lengths = raw.diagonal(dim1=-2, dim2=-1).exp().diag_embed()
        window = {"scale_tril": start @ (torch.eye(2) + raw.tril(-1)) @ lengths}
    else:
        window = {"scale_tril" if module.structure == "covariance" else "scale": start * raw.exp()}
    weights, factors = logs.softmax(-1), held.get("per_sample")
    return oracle.log_density(x.double(), samples, weights=weights, per_sample=factors, **window)


def random_module(draw, is_classifier):
    n, structure = draw.choice([6, 8]), draw.choice(["scalar", "diagonal", "full", "covariance"])
    factors, weights = (draw.choice([None, 1 + torch.rand(n)]) for _ in range(2))
    tril = torch.tensor([[0.6, 0], [0.2, 0.5]])
    shape = {"scale_tril": tril} if structure in ("full", "covariance") else {"scale": 0.7}
    bandwidth, rows = tp.Bandwidth(per_sample=factors, **shape), torch.randn(n, 2)
    options = {"structure": structure, "weights": weights, "learn_bandwidth": draw.random() < 0.5}
    if is_classifier:
        return Classifier(rows, torch.arange(n) % 2, bandwidth, **options)
    options |= {name: draw.random() < 0.5 for name in ("learn_samples", "learn_weights")}
    return Density(rows, bandwidth, **options)


NAMES = "samples|start|bandwidth|weight|per_sample|settings|priors|features|classes"


def outcome_of_mutation(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    is_classifier, x = draw.random() < 0.3, torch.randn(4, 2)
    module = random_module(draw, is_classifier)
    loads = draw.random() < 0.5
    state = (random_module(draw, is_classifier) if loads else module).state_dict()
    keys = draw.sample(list(state), draw.choice([1, 1, 2]))
    changed = {key: spoilt(state[key], draw) for key in keys}
    if loads:
        state = {key: value for key, value in (state | changed).items() if value is not None}
        before, strict = module(x), draw.random() < 0.5
        try:
            keys = module.load_state_dict(state, strict, assign=draw.random() < 0.3)
        except RuntimeError as error:
            assert "is refused" in str(error) or (strict and "Missing key" in str(error))
            assert torch.equal(module(x), before)
            return "refused"
        assert not keys.unexpected_keys
        for key, value in state.items():
            if "settings" not in key:
                held = module.state_dict()[key].double()
                assert_close(
                    *(y.clamp_min(-1e30) for y in (held, value.double())), rtol=1e-6, atol=0
                )
    else:
        for key, value in changed.items():
            path, _, name = key.rpartition(".")
            owner = module.get_submodule(path)
            if value is not None and isinstance(getattr(owner, name), nn.Parameter):
                value = nn.Parameter(value, value.is_floating_point())
            setattr(owner, name, value)
    try:
        found = module(x)
    except (TypeError, ValueError) as error:
        assert re.search("hold a batch" if loads else NAMES, str(error))
        return "raised"
    assert_close(found.double(), by_the_book(module, x), atol=1e-4, rtol=1e-4)
    return "loaded" if loads else "assigned"


def test_any_mutation_gives_the_oracles_answer_or_a_clear_error():
    outcomes = [outcome_of_mutation(seed) for seed in range(400)]
    assert all(outcomes.count(x) > 30 for x in ("refused", "raised", "loaded", "assigned"))
