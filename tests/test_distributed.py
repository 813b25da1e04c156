"""Real processes over gloo. Each compares its own results with the single-process ones."""

import datetime
import math
import os

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch import multiprocessing
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchparzen as tp
from tests import test_module_tools
from torchparzen import distributed

N = 60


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
    for samples, options in [
        (clean, {"structure": "full"}),
        (rounded, {"adaptive": True}),
        (rounded, {"structure": "diagonal", "adaptive": True}),
        ((3 * clean).round() + clean - clean, {"structure": "scalar"}),
        (series, {"structure": "scalar"}),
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
    ]:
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


def raise_together(rank):
    rows = torch.rand(5, 2)
    for samples, bandwidth, cause in [
        (rows * (math.nan if rank == 1 else 1), 1, "must be finite"),
        (rows, 1 + rank, "agree on bandwidth"),
        (rows[:, : 1 + (rank == 0)], 1, "agree on the number of features"),
        (rows[:0], 1, "empty"),
        (rows * 0, "scott", "no spread"),
    ]:
        with pytest.raises(ValueError, match=cause):
            distributed.loo_log_density(samples, bandwidth)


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


def train_in_parallel(rank, size):
    samples, batches = torch.randn(500, 2), torch.randn(size, 8, 2)
    alone, shared = (torch.nn.Sequential(tp.nn.ParzenDensity(samples)) for _ in range(2))
    parallel = DistributedDataParallel(shared)
    parallel(batches[rank]).mean().backward()
    alone(batches).mean().backward()
    assert_close(shared[0].raw_bandwidth.grad, alone[0].raw_bandwidth.grad)


def process(rank, cuts, store):
    size = len(cuts) - 1
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    compare_gradients(cuts, rank)
    compare_learning(cuts, rank)
    raise_together(rank)
    match_labels(cuts, rank)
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
def test_shards_give_the_single_process_results(cuts, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    multiprocessing.spawn(process, (cuts, tmp_path / "store"), nprocs=len(cuts) - 1)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        distributed.log_density([0], [0], 1)
