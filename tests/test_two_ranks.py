"""Two processes over gloo: modules whose shapes differ, and fits that draw some of the rows."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import multiprocessing
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests import oracle
from torchparzen import distributed
from torchparzen._learning import gathering
from torchparzen.nn import ParzenClassifier, ParzenDensity

N, DRAWN = 600, 100


def refuse_other_shapes(rank):
    """Rank 1 never has fewer numbers than rank 0, as gloo would then abort it."""
    x, rows = torch.rand(3, 2), torch.rand(5000, 2)
    uneven = [
        ParzenDensity(rows[: 8 + rank]),
        ParzenDensity(rows[: 8 + 4000 * rank]),  # so many that its settings are not reached
        ParzenDensity(rows[:12]) if rank else ParzenDensity(rows[:8], weights=rows[:8, 0]),
        ParzenClassifier(rows, torch.arange(5000) < 4000 - 3000 * rank, 0.3),
    ]
    for module in uneven:
        state = [{key: tensor.clone() for key, tensor in module.state_dict().items()}]
        dist.broadcast_object_list(state)
        DistributedDataParallel(module)
        if rank:
            for _ in range(2):
                with pytest.raises(ValueError, match="other shapes"):
                    module(x)
            assert torch.compile(module, backend="eager")(x).isnan().all()
        module.load_state_dict(state[0])  # the remedy that the error gives
        found = DistributedDataParallel(module)(x).detach()
        dist.broadcast(of_rank_0 := found.clone(), 0)
        assert_close(found, of_rank_0)


def call_twice_before_backward(rank):
    samples, x = torch.rand(2, 8, 2).double(), torch.rand(2, 3, 2).double()
    module = ParzenDensity(samples[rank], 0.3)
    parallel = DistributedDataParallel(module)
    (parallel(x[0]) + parallel(x[1])).sum().backward()
    raw = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    scale = 0.3 * raw.exp().expand(2)
    oracle.log_density(x.flatten(0, 1), samples[0], scale=scale).sum().backward()
    assert_close(module.raw_bandwidth.grad, raw.grad)


def spied_fit(name, call):
    """The result of `call`, and the rows, outcomes and bandwidth of the one fit that it made."""
    fit, seen = getattr(distributed, name), []

    def spy(setup, outcomes, **keywords):
        seen.append((setup.data, outcomes, fit(setup, outcomes, **keywords)))
        return seen[-1][-1]

    fewer = mock.patch.object(gathering, "MOST_SAMPLES", DRAWN)
    with fewer, mock.patch.object(distributed, name, spy):
        result = call()
    ((data, outcomes, bandwidth),) = seen
    assert data.count == DRAWN
    return result, data, outcomes, bandwidth.factor * (DRAWN / N) ** (1 / 5)


def learn_from_a_draw(rank, cut):
    mine, samples = slice(cut, N) if rank else slice(cut), torch.randn(N, 1).double()
    x, weights = samples[:5], torch.ones(N).double().index_fill(0, torch.arange(10, 20), 500)
    weights[:5] = 0
    targets = samples[:, 0].sin() + 0.3 * torch.randn(N)
    found, data, _, scale = spied_fit(
        "learned_for_targets",
        lambda: distributed.regress(
            x, samples[mine], targets[mine], "learn", weights=weights[mine]
        ),
    )
    assert torch.isin(samples[10:20], data.samples).all()  # the heavy rows
    assert not torch.isin(samples[:5], data.samples).any()
    heavy_share = data.shares()[torch.isin(data.samples, samples[10:20])[:, 0]].sum()
    assert heavy_share.item() == pytest.approx(5000 / 5585, abs=0.03)
    scale = scale * (N / (N - 5)) ** (1 / 5)
    terms = weights * (-((x - samples.T) / scale).square() / 2).exp()
    assert_close(found, terms @ targets / terms.sum(1))

    labels = torch.arange(N) >= N - 8  # a rare class, which only one shard holds
    samples[labels] += 3
    found, data, places, scale = spied_fit(
        "learned_for_classes", lambda: distributed.classify(x, samples[mine], labels[mine], "learn")
    )
    assert places.sum() == 8
    assert data.shares()[places == 1].sum().item() == pytest.approx(8 / N, rel=0.3)
    terms = (-((x - samples.T) / scale).square() / 2).exp()
    assert_close(found[:, 1].exp(), terms[:, labels].sum(1) / terms.sum(1))


def process(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=90), 2, rank)
    refuse_other_shapes(rank)
    call_twice_before_backward(rank)
    for cut in (250, 0):
        learn_from_a_draw(rank, cut)
    dist.barrier()
    os._exit(0)


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    multiprocessing.spawn(process, (tmp_path / "store",), nprocs=2)
