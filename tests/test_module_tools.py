"""The modules inside torch's tools for ensembles, averages, replicas and checkpoints."""

import copy
import importlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.nn.utils import parametrize, prune
from torch.optim import swa_utils
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle
from tests.states.make import frame
from tests.test_modules import elaborate
from tests.test_states import ROWS, UNLIKE, blank_like, by_the_book, kinds

Density, Classifier = tp.nn.ParzenDensity, tp.nn.ParzenClassifier


def weighted(**options):
    """With a weight of zero, whose logarithm is hard to average."""
    bandwidth = tp.Bandwidth(scale=0.3 + torch.rand(2), per_sample=1 + torch.rand(8))
    return Density(torch.randn(8, 2), bandwidth, weights=torch.randperm(8), **options)


def classifier():
    priors = [0, 1, 1 + torch.rand(()).item()]
    return Classifier(torch.randn(9, 2), list("abc") * 3, 0.5, priors=priors)


def expected_of(module, x):
    return by_the_book(module, x).float()


def ensemble(members, x, base=None):
    base = copy.deepcopy(base or members[0]).to("meta")
    return vmap(lambda *state: functional_call(base, state, x))(*stack_module_state(members))


@pytest.mark.parametrize("make", [weighted, classifier])
def test_each_member_of_an_ensemble_has_its_own_tensors(make):
    members, x = [make() for _ in range(3)], torch.randn(4, 2)
    assert_close(ensemble(members, x), torch.stack([expected_of(m, x) for m in members]))
    parameters, buffers = stack_module_state(members)
    found = vmap(grad(lambda *state: functional_call(members[0], state, x).exp()[0].amax()))(
        parameters, buffers
    )
    members[2](x).exp()[0].amax().backward()
    for name, parameter in members[2].named_parameters():
        assert_close(found[name][2], parameter.grad)
    assert not any(isinstance(x, torch.Tensor) for x in vars(members[0]).values())


@pytest.mark.parametrize("setting", UNLIKE)
def test_settings_are_honoured_or_raise(setting):
    one, other = UNLIKE[setting](0), UNLIKE[setting](1)
    x = frame(ROWS, "ab") if setting == "columns" else ROWS + 0.05
    before = one(x)
    assert_close(functional_call(one, other.state_dict(), x), other(x))
    assert torch.equal(one(x), before)
    if setting != "columns":
        assert_close(ensemble([other, other], x, base=one)[1], other(x))
    with pytest.raises(ValueError, match=r"share their settings, but have (axes|" + setting + ")"):
        ensemble([one, one, other], x)
    for mine, theirs in zip(one.buffers(), other.buffers(), strict=True):
        mine.data.copy_(theirs)  # which no counter sees
    assert torch.equal(one(x), other(x)) and repr(one) == repr(other)


def test_members_with_other_tensors_raise():
    plain, heavy = Density(ROWS), Density(ROWS, weights=torch.rand(6))
    late = copy.deepcopy(plain)
    late.log_weights = torch.rand(6)
    for members, base in [([plain, heavy], None), ([plain, late], None), ([plain] * 2, heavy)]:
        with pytest.raises(ValueError, match="log_weights"):
            ensemble(members, ROWS, base)


def test_a_module_without_weights_is_exported_and_averaged_whatever_its_history():
    layer, reloaded = Density(ROWS, 0.3), weighted()
    reloaded.load_state_dict(layer.state_dict())
    assert_close(torch.export.export(reloaded, (ROWS,)).module()(ROWS), expected_of(layer, ROWS))
    layer.per_sample, layer.log_weights = torch.ones(6), torch.zeros(6)
    assert list(dict(layer.named_buffers())) == list(dict(weighted().named_buffers()))


def test_a_compiled_call_does_not_pass_over_other_settings():
    one, other = UNLIKE["bounds"](0), UNLIKE["bounds"](1)
    call = torch.compile(lambda s: functional_call(one, s, ROWS), backend="eager", fullgraph=True)
    assert_close(call(copy.deepcopy(one.state_dict())), one(ROWS))
    assert call(other.state_dict()).isnan().all()


@pytest.mark.parametrize("make", [weighted, classifier])
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0.5),
        ({"avg_fn": swa_utils.get_ema_avg_fn(0.9)}, 0.1),
        ({"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}, 0.1),
    ],
    ids=["mean", "moving", "moving, fused"],
)
def test_an_averaged_model_follows_the_samples(make, use_buffers, options, share):
    module, x = make(), torch.randn(4, 2)
    averaged = swa_utils.AveragedModel(module, use_buffers=use_buffers, **options)
    averaged.update_parameters(module)
    expected = expected_of(module, x - 5 * (share if use_buffers else 1))
    for density in getattr(module, "densities", [module]):
        density.samples += 5
    averaged.update_parameters(module)
    assert_close(averaged(x), expected, atol=1e-4, rtol=1e-5)


def test_an_averaged_model_of_unlike_modules_raises_until_a_state_mends_it():
    one, other = UNLIKE["bounds"](0), UNLIKE["bounds"](1)
    averaged = swa_utils.AveragedModel(one, use_buffers=True)
    averaged.update_parameters(one), averaged.update_parameters(other)
    with pytest.raises(ValueError, match="average of modules that differ"):
        averaged.double()(ROWS)
    averaged.module.load_state_dict(other.state_dict())
    assert_close(averaged(ROWS).float(), other(ROWS))


def plans_of(layer):
    """Whether a plan had to be made, as it would be on a GPU."""
    made = []
    layer._settings.plans.recall("a kind", lambda: made.append(True))
    return len(made)


def test_replicas_use_their_own_copies_and_keep_the_plans():
    replication = importlib.import_module("torch.nn.parallel.replicate")

    def copies(tensors, devices, detach=False):
        return [[x.to(dtype, copy=True) for x in tensors] for dtype in (torch.float, torch.double)]

    module, x, planned = classifier(), torch.randn(4, 2), 0
    for _ in range(3):  # a second dtype stands for a second device
        with mock.patch.object(replication, "_broadcast_coalesced_reshape", copies):
            replicas = replication.replicate(module, [0, 1])
        scores = [replica(x) for replica in replicas]
        planned += plans_of(replicas[1].densities[0])
    assert planned == 1 and [y.dtype for y in scores] == [torch.float, torch.double]
    assert_close([y.float() for y in scores], [expected_of(module, x)] * 2)
    scores[1][:, 1].sum().backward()
    assert module.densities[1].raw_bandwidth.grad != 0


@pytest.mark.parametrize("assign", [False, True])
def test_a_module_is_filled_from_the_meta_device(assign):
    for source, queries in kinds().values():
        module = blank_like(source).to("meta")
        module = module if assign else module.to_empty(device="cpu")
        module.load_state_dict(source.state_dict(), assign=assign)
        assert torch.equal(module(queries), source(queries))
    with torch.device("meta"):
        layer = Density(torch.empty(6, 2), 0.3, bounds=(0, 1))
    source = Density(ROWS, 0.2, bounds=(0, 1))
    layer.to_empty(device="cpu")
    layer.load_state_dict({k: x for k, x in source.state_dict().items() if k != "settings"}, False)
    assert torch.equal(layer(ROWS), source(ROWS))


@pytest.mark.parametrize("make", [elaborate, classifier])
def test_half_precision_rounds_nothing(make):
    module, x = make(), torch.rand(4, 2).half()
    before = module(x)
    assert torch.equal(nn.Sequential(module).half()(x), before)


def test_parametrised_and_pruned_tensors():
    def make():
        layer = weighted(learn_samples=True, learn_weights=True)
        parametrize.register_parametrization(layer, "raw_bandwidth", nn.Sigmoid())
        return prune.l1_unstructured(layer, "samples", 5)

    layer, other, x = make(), make(), torch.randn(4, 2)
    other.load_state_dict(layer.state_dict())
    expected = oracle.log_density(
        x,
        layer.samples_orig * layer.samples_mask,
        weights=layer.log_weights.exp(),
        scale=layer.start * torch.tensor(0.5).exp(),
        per_sample=layer.per_sample,
    )
    assert_close([layer(x), other(x)], [expected] * 2)
    other(x).sum().backward()
    assert all(parameter.grad.any() for parameter in other.parameters())


def agree_and_train(rank):
    """This and the next run in the two processes of `test_distributed`."""

    def make(seed):
        torch.manual_seed(seed)
        columns, rows = ["ab", "ba"][seed], torch.rand(8, 2)
        return Classifier(
            frame(rows, columns),
            ["a", "bc"[seed]] * 4,
            0.3 + seed,
            bounds=(0, 1 + 9 * seed),
            weights=torch.rand(8),
        )

    first, mine, x = make(0), make(rank), torch.linspace(0, 1, 24).view(2, 2, 3, 2)
    mine(x)
    parallel = nn.parallel.DistributedDataParallel(mine)
    assert_close(parallel(frame(ROWS, "ba")), first(frame(ROWS, "ba")))
    assert mine.classes == ["a", "b"]
    (parallel(x[rank, 0])[:, 0] + parallel(x[rank, 1])[:, 0]).sum().backward()
    first(x)[..., 0].sum().div(2).backward()
    assert_close(*([p.grad for p in module.parameters()] for module in (mine, first)))

    layer = Density(torch.rand(8 + rank, 2), weights=torch.rand(8 + rank))
    torch.distributed.broadcast_object_list(state := [layer.state_dict()])
    layer.load_state_dict(state[0])
    parallel, planned = nn.parallel.DistributedDataParallel(layer), 0
    for _ in range(4):
        (parallel(x[0]) + parallel(x[1])).sum().backward()
        planned += plans_of(layer)
    assert planned == 1


def checkpoint(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    def network(seed):
        torch.manual_seed(seed)
        rows = frame(torch.rand(6, 2), ["ab", "ba"][seed])
        members = [Density(rows, bounds=(0, 1 + seed)), Classifier(rows, [seed, 5] * 3, 0.3)]
        return nn.ModuleList(members)

    source, x = network(0), frame(ROWS, "ab")
    state = states.get_model_state_dict(nn.parallel.DistributedDataParallel(source))
    dcp.save(state, checkpoint_id=folder)
    read, sent = network(1), network(1).to("meta")
    parallel = nn.parallel.DistributedDataParallel(read)
    dcp.load(found := states.get_model_state_dict(parallel), checkpoint_id=folder)
    states.set_model_state_dict(parallel, found)
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(sent, {} if rank else state, options=options)
    for loaded in (read, sent):
        assert_close([module(x) for module in loaded], [module(x) for module in source])
        assert loaded[1].classes == [0, 5]
