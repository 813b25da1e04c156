"""Real processes over gloo. Each compares its own results with the single-process ones."""

import datetime
import math
import os
from unittest import mock

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch import multiprocessing
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchparzen as tp
from tests import oracle, test_module_tools
from torchparzen import distributed
from torchparzen._estimate.lockstep import Lockstep

N = 60
WIDTH = torch.tensor(0.25, dtype=torch.float64)


def compare_gradients(cuts, rank):
    mine = slice(*cuts[rank : rank + 2])
    asked = (
        [slice(0, 9), slice(0, 0)] if len(cuts) == 3 else [slice(0, 0), slice(0, 4), slice(4, 9)]
    )[rank]
    weights = torch.rand(N).double().index_fill(0, torch.tensor([0, 1]), 0)
    tensors = [
        torch.rand(9, 2).double(),
        torch.rand(N, 2).double(),
        weights,
        1 + weights,
        weights[2:6].view(2, 2) + 0.2,
    ]
    upstream, groups = torch.randn(N).double(), torch.arange(N) % 4

    def scores(api, x, samples, weights, factors, matrix, labels):
        shaped = tp.Bandwidth(scale_tril=matrix.tril(), per_sample=factors)
        yield api.log_density(x, samples), False
        yield api.log_density(x, samples, shaped, weights=weights, kernel="epanechnikov"), False
        yield (
            api.loo_log_density(samples, weights=weights, bounds=(0, 1), periodic=[True, False]),
            True,
        )
        yield api.loo_log_density(samples, shaped, groups=labels), True
        yield api.log_density(x, samples, weights=weights, spherical=True), False
        window = tp.Bandwidth(scale=matrix[0, 0], per_sample=factors)
        yield api.loo_log_density(samples, window, spherical=True), True

    parts = [asked, mine, mine, mine, slice(None)]
    whole = [x.clone().requires_grad_() for x in tensors]
    local = [x[part].clone().requires_grad_() for x, part in zip(tensors, parts, strict=True)]
    for (expected, by_row), (found, _) in zip(
        scores(tp, *whole, groups), scores(distributed, *local, groups[mine]), strict=True
    ):
        rows = mine if by_row else asked
        assert_close(found, expected[rows])
        options = {"materialize_grads": True, "retain_graph": True}
        wanted = torch.autograd.grad(expected, whole, upstream[: len(expected)], **options)
        actual = torch.autograd.grad(found, local, upstream[rows], **options)
        assert_close(list(actual), [x[part] for x, part in zip(wanted, parts, strict=True)])


def compare_learning(cuts, rank):
    mine = slice(*cuts[rank : rank + 2])
    clean = torch.randn(N, 2).double()
    rounded = torch.cat([clean[:-1].round(), torch.tensor([[0, 900]])])
    bootstrap = clean[torch.randint(N, (N,))]
    series = torch.randn(N // 3, 4).double().repeat_interleave(3, 0) + 0.01 * torch.randn(N, 4)
    fits = [
        (clean, {"structure": "full"}),
        (rounded, {"adaptive": True}),
        (rounded, {"structure": "diagonal", "adaptive": True}),
        ((3 * clean).round() + clean - clean, {"structure": "scalar"}),
        (series, {"structure": "scalar"}),
        (bootstrap.abs(), {"adaptive": True, "spherical": True}),
        (bootstrap, {"kernel": "hypercube", "structure": "diagonal"}),
        (clean[: N // 2].repeat(2, 1), {"held_out": bootstrap}),
        (
            clean,
            {
                "weights": torch.rand(N).double(),
                "groups": torch.arange(N) % 3,
                "structure": "diagonal",
            },
        ),
    ]
    for samples, options in fits[len(cuts) % 2 :: 2]:  # the two ways to cut take turns
        expected = tp.learn_bandwidth(samples, **options)
        shard = {name: x[mine] if isinstance(x, torch.Tensor) else x for name, x in options.items()}
        found = distributed.learn_bandwidth(samples[mine], **shard)
        assert found.notes == expected.notes
        assert_close(found.bandwidth.covariance, expected.bandwidth.covariance, rtol=1e-4, atol=0)
        if (factors := expected.bandwidth.per_sample) is not None:
            assert_close(found.bandwidth.per_sample, factors[mine], rtol=1e-4, atol=0)
        first = found.bandwidth.scale.clone()
        dist.broadcast(first, 0)
        assert torch.equal(first, found.bandwidth.scale)


def compare_predictions(cuts, rank):
    """The first shard lacks a class, one query is out of reach, and one rank has no queries."""
    mine, asked = slice(*cuts[rank : rank + 2]), [slice(0, 7), slice(0, 0), slice(0, 0)][rank]
    labels = torch.cat([torch.arange(30) % 2, torch.arange(30) % 3]) * 2
    x, samples = torch.rand(7, 2).double(), torch.rand(N, 2).double()
    x[0] = 9
    weights = torch.rand(N).double().index_fill(0, torch.tensor([0, 40]), 0)
    tensors = [x, samples, weights, torch.randn(N, 2).double(), torch.rand(3).double()]

    def answers(api, x, samples, weights, targets, priors, labels):
        yield api.classify(x, samples, labels)
        compact = {"weights": weights, "kernel": "biweight"}
        yield api.classify(x, samples, labels.numpy().astype(str), 1 + priors[0], **compact)
        yield api.classify(x, samples, labels, 0.3, priors=priors, weights=weights)
        yield api.regress(x, samples, targets[:, 0])
        yield api.regress(x, samples, targets, 1 + priors[0], **compact)

    parts = [asked, mine, mine, mine, slice(None)]
    whole = [x.clone().requires_grad_() for x in tensors]
    local = [x[part].clone().requires_grad_() for x, part in zip(tensors, parts, strict=True)]
    for expected, found in zip(
        answers(tp, *whole, labels), answers(distributed, *local, labels[mine]), strict=True
    ):
        assert_close(found, expected[asked])
        upstream = torch.randn(expected.shape).double()
        wanted = torch.autograd.grad(expected, whole, upstream, materialize_grads=True)
        actual = torch.autograd.grad(found, local, upstream[asked], materialize_grads=True)
        assert_close(list(actual), [x[part] for x, part in zip(wanted, parts, strict=True)])

    sizes = pd.Categorical(["s", "m", "l"] * 20, ["s", "m", "l"], ordered=True)
    frame = pd.DataFrame({"x": samples[:, 0].numpy(), "size": sizes})
    unseen = pd.DataFrame({"x": [0.2, 0.7], "size": ["xl" if rank == 0 else "m", "s"]})
    found = distributed.regress(unseen, frame[mine], samples[mine, 1])
    assert_close(found, tp.regress(unseen, frame, samples[:, 1]))


def compare_learning_by_name(cuts, rank):
    mine, samples = slice(*cuts[rank : rank + 2]), torch.randn(N, 1).double()
    targets, x = samples[:, 0].sin() + 0.3 * torch.randn(N), samples[:5]
    close = {"rtol": 1e-3, "atol": 1e-3}
    found = distributed.classify(x, samples[mine], targets[mine] > 0, "learn")
    assert_close(found, tp.classify(x, samples, targets > 0, "learn"), **close)
    found = distributed.regress(x, samples[mine], targets[mine], "learn")
    fit = tp.learn_bandwidth(samples, targets=targets)
    assert_close(found, tp.regress(x, samples, targets, fit), **close)
    found = distributed.log_density(x, samples[mine], "learn")
    assert_close(found, tp.log_density(x, samples, "learn"), **close)


def compare_mixed_input(cuts, rank):
    """Each rank gives its weights in another form, and one has a query that is not finite."""
    mine, counts = slice(*cuts[rank : rank + 2]), torch.arange(N) % 5
    samples, x = torch.rand(N, 2), torch.tensor([[0.5, 0.5], [math.nan if rank else 0, 0]])
    weights = [counts[mine].float(), counts[mine].numpy(), counts[mine].tolist()][rank]
    expected = oracle.log_density(
        x.double(), samples.double(), scale=WIDTH, weights=counts.double()
    )
    with torch.device("meta"):
        found = distributed.log_density(x, samples[mine], 0.25, weights=weights)
    assert_close(found, expected.float(), equal_nan=True)


def raise_together(rank):
    rows, odd = torch.rand(5, 2), rank == 1
    learned = rows.clone().requires_grad_(odd)
    for changed, cause in [
        ({"samples": rows * (math.nan if odd else 1)}, "must be finite"),
        ({"weights": -rows[:, 0] if odd else rows[:, 0]}, "not negative"),
        ({"groups": [0, 1, 0, 1, 0.5 * odd]}, "must be an integer"),
        ({"backend": "none" if odd else "auto"}, "backend"),
        ({"bandwidth": 1 + rank}, "agree on bandwidth"),
        ({"bandwidth": torch.ones((), requires_grad=odd)}, "agree on bandwidth"),
        ({"samples": rows[:, : 1 + odd]}, "agree on the number of features"),
        ({"samples": rows.double() if odd else rows}, "agree on the dtype"),
        ({"samples": learned}, "agree on samples"),
        ({"kernel": "student" if odd else "gaussian"}, "agree on kernel"),
        ({"bounds": (0, 1 + odd)}, "agree on bounds"),
        ({"weights": rows[:, 0] if odd else None}, "agree on weights"),
        ({"weights": learned[:, 0]}, "agree on weights"),
        ({"groups": range(5) if odd else None}, "agree on groups"),
        ({"samples": rows[:0]}, "empty"),
        ({"weights": 0 * rows[:, 0]}, "all be zero"),
        ({"samples": rows * 0, "bandwidth": "scott"}, "no spread"),
    ]:
        with pytest.raises(ValueError, match=cause):
            distributed.loo_log_density(**{"samples": rows, "bandwidth": 1} | changed)
    with pytest.raises(ValueError, match="agree on the function"):
        (distributed.learn_bandwidth if odd else distributed.loo_log_density)(rows)
    with pytest.raises(RuntimeError, match="cannot run under"):
        torch.func.jacrev(distributed.loo_log_density)(
            rows
        ) if odd else distributed.loo_log_density(rows)
    labels = [0, 1, 0, 1, 1]
    for changed, cause in [
        ({"labels": labels[odd:]}, "labels has shape"),
        ({"labels": list("ababb") if odd else labels}, "the ranks have both"),
        ({"priors": [1, 1 + odd]}, "agree on priors"),
        ({"labels": [labels] * 2 if odd else labels}, "not a batch"),
    ]:
        with pytest.raises(ValueError, match=cause):
            distributed.classify(rows, rows, **{"labels": labels} | changed)
    for targets, cause in [(rows / (rank - 1), "must be finite"), (learned, "agree on targets")]:
        with pytest.raises(ValueError, match=cause):
            distributed.regress(rows, rows, targets)
    with pytest.raises(ValueError, match="agree on robust"):
        distributed.learn_bandwidth(rows, robust=odd)


def fail_midway(rank):
    """Rank 1 fails at one point of a call after another. The group stays usable."""
    x, samples = torch.rand(3, 2), torch.rand(200, 2, requires_grad=True)

    def train():
        distributed.log_density(x, samples, weights=samples[:, 0]).sum().backward()

    def learn():
        distributed.learn_bandwidth(samples[:6], structure="scalar")

    meet = Lockstep.meet
    for call, step in [(train, 1), (learn, 101)]:
        with mock.patch.object(Lockstep, "meet", autospec=True, side_effect=meet) as spy:
            call()
        assert spy.call_count > 20
        for fatal in range(0, spy.call_count, step):

            def fail(*arguments, left=iter(range(fatal, -1, -1))):  # noqa: B008
                if rank == 1 and next(left) == 0:
                    raise MemoryError("no room")
                return meet(*arguments)

            error, cause = (MemoryError, "") if rank == 1 else (RuntimeError, "Rank 1 failed.*")
            failing = mock.patch.object(Lockstep, "meet", fail)
            with failing, pytest.raises(error, match=f"{cause}no room"):
                call()


def fall_out_of_step(rank):
    rows, odd = torch.rand(5, 2, requires_grad=True), rank == 1
    first, second = (distributed.loo_log_density(rows).sum() for _ in range(2))
    with pytest.raises(RuntimeError, match="same calls in the same order"):
        (first if odd else second).backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="rank 1 is at the start of a call"):
        distributed.loo_log_density(rows) if odd else first.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(first, rows, create_graph=odd, retain_graph=True)
    if odd:
        rows.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        first.backward()


def use_a_subgroup(rank, size):
    group, samples = dist.new_group(list(range(1, size))), torch.rand(size, 4).double()
    if rank == 0:
        with pytest.raises(ValueError, match="not in this group"):
            distributed.loo_log_density(samples[rank], group=group)
        return
    whole, mine = (x.clone().requires_grad_() for x in (samples[1:], samples[rank]))
    expected = oracle.log_density(samples[0, :, None], whole.view(-1, 1), scale=WIDTH)
    found = distributed.log_density(samples[0], mine, WIDTH, group=group)
    assert_close(found, expected)
    (found.sum() / (size - 1) + expected.sum()).backward()
    assert_close(mine.grad, whole.grad[rank - 1])
    with pytest.raises(ValueError, match="finite" if rank == 1 else "Rank 1 has bad input"):
        distributed.loo_log_density(mine / (rank - 1), group=group)
    with pytest.raises(TypeError, match="go in groups"):
        distributed.loo_log_density(mine, group=[0, 0, 1, 1])


def match_labels(cuts, rank):
    frame = pd.DataFrame(torch.rand(N, 2).double().numpy(), columns=["a", "b"])
    weights, groups = frame.a + 1, pd.Series(range(N)) % 3
    mine = slice(*cuts[rank : rank + 2])
    shard, options = frame[mine], {"weights": weights[mine][::-1], "groups": groups[mine][::-1]}
    expected = tp.loo_log_density(
        frame.to_numpy(), [0.1, 0.4], weights=weights.to_numpy(), groups=groups.to_numpy()
    )
    assert_close(
        distributed.loo_log_density(shard, {"b": 0.4, "a": 0.1}, **options), expected[mine]
    )
    found = distributed.log_density(frame, shard if rank else shard.to_numpy())
    assert_close(found, tp.log_density(frame, frame))
    with pytest.raises(ValueError, match="agree on the columns"):
        distributed.loo_log_density(shard if rank else shard[["b", "a"]])


def unite_categories(cuts, rank):
    """Each rank sees other categories. "a" has weight in the last shard alone, and "b" in none."""
    frame = pd.DataFrame({"x": torch.rand(N).double().numpy(), "code": 9 - pd.RangeIndex(N) // 20})
    frame["kind"] = ["a", "b", *"zzyyy" * 5, *"cd" * 16, "a"]
    weights, mine = (frame.index > 1) * 1.0, slice(*cuts[rank : rank + 2])
    shard, listed = frame[mine], {"categorical": "code"}
    expected = tp.loo_log_density(frame, weights=weights, **listed)
    assert expected[0].isfinite() and expected[1] == -math.inf
    found = distributed.loo_log_density(shard, weights=weights[mine], **listed)
    assert_close(found, expected[mine])
    found = distributed.log_density(frame, shard, **listed)
    assert_close(found, tp.log_density(frame, frame, **listed))
    codes = torch.tensor(frame[["x", "code"]].to_numpy())
    found = distributed.log_density(codes, codes[mine], categorical=1)
    assert_close(found, tp.log_density(codes, codes, categorical=1))
    with pytest.raises(ValueError, match="agree on what column 'code' holds"):
        distributed.loo_log_density(shard, categorical="code" if rank else None)


def train_in_parallel(rank, size):
    samples, batches = torch.randn(500, 2), torch.randn(size, 8, 2)
    alone, shared = (torch.nn.Sequential(tp.nn.ParzenDensity(samples)) for _ in range(2))
    parallel = DistributedDataParallel(shared)
    parallel(batches[rank]).mean().backward()
    alone(batches).mean().backward()
    assert_close(shared[0].raw_bandwidth.grad, alone[0].raw_bandwidth.grad)


def process(rank, cuts, store):
    size = len(cuts) - 1
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    compare_gradients(cuts, rank)
    compare_learning(cuts, rank)
    compare_predictions(cuts, rank)
    if size == 3:
        compare_learning_by_name(cuts, rank)
    compare_mixed_input(cuts, rank)
    raise_together(rank)
    fall_out_of_step(rank)
    if size == 2:
        fail_midway(rank)
    use_a_subgroup(rank, size)
    match_labels(cuts, rank)
    unite_categories(cuts, rank)
    train_in_parallel(rank, size)
    if size == 2:
        test_module_tools.agree_and_train(rank)
        test_module_tools.checkpoint(rank, store.parent / "checkpoint")
    dist.barrier()
    if rank < size - 1:  # the last rank is gone
        with pytest.raises(RuntimeError):
            distributed.loo_log_density(torch.rand(5))
    os._exit(0)


@pytest.mark.parametrize("cuts", [(0, 25, N), (0, 2, 2, N)], ids=["two uneven", "three, one empty"])
def test_shards_give_the_single_process_results(cuts, tmp_path):
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])  # once for all the ranks
    arguments = cuts, tmp_path / "store"
    multiprocessing.start_processes(process, arguments, len(cuts) - 1, start_method="forkserver")


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        distributed.log_density([0], [0], 1)
