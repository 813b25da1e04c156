"""Check the CUDA path on a real card, then time it: ``python -m benchmarks.gpu``.

It needs no network and no pytest. No check is ever skipped; a peer that cannot run is
reported in the table. ``--rehearse`` goes through the same steps on the CPU at toy sizes.
"""

import argparse
import contextlib
import itertools
import math
import sys
import traceback
from functools import partial
from unittest import mock

import torch

import torchparzen as tp
from benchmarks import gpu_timings
from tests import conformance, oracle
from torchparzen._engine.methods import lattice


def layer_and_queries(device, size, d=3, **options):
    layer = tp.nn.ParzenDensity(torch.randn(size, d, device=device), learn_samples=True, **options)
    return layer, torch.randn(size, d, device=device)


@contextlib.contextmanager
def on_the_lattice(device, expected=True):
    """Check the planner's own choice. At a rehearsal's sizes the lattice must be forced."""
    if device == "cpu":
        with conformance.forcing("lattice") if expected else contextlib.nullcontext():
            yield
        return
    call = lattice.Lattice.__call__
    with mock.patch.object(lattice.Lattice, "__call__", autospec=True, side_effect=call) as ran:
        yield
    assert ran.called == expected, f"the lattice ran {ran.call_count} sweeps"


@contextlib.contextmanager
def never_waiting(device):
    set_mode = torch.cuda.set_sync_debug_mode if device != "cpu" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def assert_like_the_direct_sum(layer, step):
    """The results and gradients of a `step`, which maps a module to its scores."""
    direct = tp.nn.ParzenDensity(layer.samples.detach(), learn_samples=True, method="direct")
    direct.load_state_dict(layer.state_dict())
    found, expected = step(layer), step(direct)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-5)
    upstream = torch.rand_like(found)
    slopes = [
        torch.autograd.grad(scores, [module.samples, module.raw_bandwidth], upstream)
        for scores, module in [(found, layer), (expected, direct)]
    ]
    # The bandwidth's gradient is a sum of terms near one, which cancel at the optimum.
    for got, want, least in zip(*slopes, (0, 1e-2 * len(found)), strict=True):
        assert (got - want).norm() <= 1e-3 * want.norm().clamp_min(least)


def repeats_its_bits(device, size):
    """On a card, by the lattice, pruned, direct and on tensor cores."""
    for n, d, options in [
        (5 * size, 2, {}),
        (5 * size, 2, {"kernel": "epanechnikov"}),
        (size, 3, {"method": "direct"}),
        (size, 64, {}),
    ]:
        x, weights = torch.randn(n, d, device=device).requires_grad_(), torch.rand(n, device=device)
        with on_the_lattice(device, d == 2 and not options):
            results = [tp.loo_log_density(x, weights=weights, **options) for _ in range(2)]
        slopes = [torch.autograd.grad(result.sum(), x)[0] for result in results]
        assert torch.equal(*results) and torch.equal(*slopes), (d, options)


def routes_agree_at_scale(device, size):
    """On a card this is far more than 2³¹ pairs."""
    for d, kernel in [(1, "gaussian"), (2, "gaussian"), (3, "gaussian"), (2, "epanechnikov")]:
        x, samples = torch.randn(2, 5 * size, d, device=device)
        with on_the_lattice(device, kernel == "gaussian"):
            auto = tp.log_density(x, samples, kernel=kernel)
        direct = tp.log_density(x, samples, kernel=kernel, method="direct")
        scale = tp.select_bandwidth(samples, kernel=kernel).scale.cpu().double()
        exact = oracle.log_density(
            x[-8:].cpu().double(), samples.cpu().double(), kernel, scale=scale
        )
        torch.testing.assert_close(direct[-8:].cpu().double(), exact, atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(auto, direct, atol=2e-4, rtol=2e-5)


def the_lattice_keeps_double_precision(device, size):
    for d in (1, 2):
        x, samples = torch.randn(2, 2 * size, d, device=device, dtype=torch.float64)
        with on_the_lattice(device):
            auto = tp.log_density(x, samples, 0.2)
        direct = tp.log_density(x, samples, 0.2, method="direct")
        torch.testing.assert_close(auto, direct, atol=2e-10, rtol=2e-10)


def a_module_takes_the_lattice(device, size):
    """Its first call plans, and the second must give the same bits."""
    for d in (1, 2, 3):
        layer, x = layer_and_queries(device, 2 * size, d)
        x[::97] *= 3  # beyond what the lattice serves
        for step in (lambda module, x=x: module(x), tp.nn.ParzenDensity.loo_log_density):
            with on_the_lattice(device):
                results = [step(layer) for _ in range(2)]
                slopes = [torch.autograd.grad(y.sum(), layer.samples)[0] for y in results]
                assert torch.equal(*results) and torch.equal(*slopes), d
                assert_like_the_direct_sum(layer, step)


def an_old_plan_gives_no_wrong_number(device, size):
    layer, x = layer_and_queries(device, size, 2)
    layer(x)
    layer.samples.data.mul_(3).add_(4)
    layer.raw_bandwidth.data.sub_(0.5)
    with on_the_lattice(device):
        assert_like_the_direct_sum(layer, lambda module: module(3 * x + 4))


def a_module_leaves_the_lattice_where_it_would_not_serve(device, size):
    for bandwidth, reach in [(1e-4, 1), (0.1, 10)]:
        layer, x = layer_and_queries(device, 5 * size, 2, bandwidth=bandwidth)
        with on_the_lattice(device, expected=False):
            layer(reach * x)


def learning_takes_the_lattice(device, size):
    with on_the_lattice(device):
        assert tp.learn_bandwidth(torch.randn(size, 2, device=device), progress=False).converged


def addresses_many_elements(device, size):
    """On a card the samples hold more than 2³¹ elements."""
    for d in (15, 64):
        samples = torch.zeros(int(size**2 * 0.055) // d, d, device=device)
        samples[-1] = 100
        found = tp.log_density(samples[-1], samples, 1.0, method="direct").item()
        assert abs(found + math.log(len(samples)) - oracle.log_peak("gaussian", d)) < 1e-4


def serves_everything_above_the_engine(device, size):
    samples = torch.randn(500, 2, dtype=torch.float64)
    calls = [
        lambda rows: tp.learn_bandwidth(rows.round(decimals=1), structure="full").bandwidth.scale,
        lambda rows: tp.loo_log_density(rows.abs(), bounds=(0, 9)),
        lambda rows: tp.knn_log_density(rows[:9] + 1, rows, 3),
        lambda rows: tp.Parzen(rows).condition(0, [0.5]).icdf([0.3]),
        lambda rows: tp.nn.ParzenClassifier(rows, rows[:, 0] > 0)(rows),
        lambda rows: torch.func.hessian(lambda x: tp.log_density(x, rows))(rows[0]),
        lambda rows: torch.tensor(tp.Parzen(rows, kernel="cosine").sample((3,)).shape),
    ]
    for call in calls:
        torch.testing.assert_close(
            call(samples.to(device)).cpu(), call(samples), atol=1e-4, rtol=1e-4
        )


def every_job_agrees_at_scale(device, size):
    """Values and gradients on the planner's own routes, against chunked torch in float64."""
    labels = torch.randint(16, (size,), device=device)
    targets = torch.randn(size, 16, device=device)

    def coded(points):
        return torch.cat([points, (3 * points[:, :1].detach().float()).floor()], 1)

    jobs = {
        "one target": lambda x, rows, **how: tp.regress(x, rows, targets[:, 0].to(x), **how),
        "16 targets": lambda x, rows, **how: tp.regress(x, rows, targets.to(x), **how),
        "classes": lambda x, rows, **how: tp.classify(x, rows, labels, **how),
        "a category": lambda x, rows, **how: tp.log_density(
            coded(x), coded(rows), categorical=[-1], **how
        ),
        "bounds": lambda x, rows, **how: tp.log_density(x, rows, bounds=(0, 1), **how),
        "the sphere": lambda x, rows, **how: tp.log_density(x, rows, spherical=True, **how),
    }
    for (name, job), d in itertools.product(jobs.items(), (2, 8, 40)):
        x, samples = torch.rand(2, size, d, device=device)
        results = []
        for queries, backend in [(x, "auto"), (x[:32].double(), "torch")]:
            leaves = [points.to(queries).clone().requires_grad_() for points in (queries, samples)]
            found = job(*leaves, bandwidth=0.03 * d**0.5, backend=backend)[:32]
            pulls, pushes = torch.autograd.grad(found.square().sum(), leaves)
            results.append([found.double(), pulls[:32].double(), pushes.double()])
        (found, *slopes), (exact, *exact_slopes) = results
        torch.testing.assert_close(found, exact, atol=2e-4, rtol=2e-5, msg=f"{name}, d={d}")
        for got, want in zip(slopes, exact_slopes, strict=True):
            assert (got - want).norm() <= 1e-3 * want.norm(), (name, d)


def never_waits_for_the_card(device, size):
    """Only the first call of each kind may, to plan."""
    for d, options in [(3, {}), (3, {"structure": "full", "learn_weights": True}), (64, {})]:
        layer, x = layer_and_queries(device, size * (5 if d == 3 else 1), d, **options)
        optimiser = torch.optim.SGD(layer.parameters(), 1e-3)
        for mode in (contextlib.nullcontext, never_waiting, never_waiting):
            with on_the_lattice(device, d == 3), mode(device):
                (layer(x).mean() + layer.loo_log_density().mean()).backward()
                optimiser.step()


def replays_from_a_graph_on_its_own_stream(device, size):
    for index in range(torch.cuda.device_count()):
        layer, x = layer_and_queries(f"cuda:{index}", 2000)
        expected = layer(2 * x).detach()  # while device 0 is the current one
        with torch.cuda.device(index), torch.no_grad():
            graph = torch.cuda.CUDAGraph()
            layer(x)
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                result = layer(x)
            x *= 2
            graph.replay()
        torch.testing.assert_close(result, expected)


def checks(device, rehearse):
    backend, size = ("torch", 200) if rehearse else ("triton", 200_000)
    found = {str(case): partial(case.run, backend, device) for case in conformance.cases(backend)}
    for name, kernel, tensors in conformance.hard_inputs():
        for dtype in conformance.DTYPES:
            found[f"{name}, {dtype}"] = partial(
                conformance.run_hard_input, kernel, tensors, dtype, backend, device
            )
    whole = [
        repeats_its_bits,
        routes_agree_at_scale,
        the_lattice_keeps_double_precision,
        a_module_takes_the_lattice,
        an_old_plan_gives_no_wrong_number,
        a_module_leaves_the_lattice_where_it_would_not_serve,
        learning_takes_the_lattice,
        never_waits_for_the_card,
        addresses_many_elements,
        serves_everything_above_the_engine,
        every_job_agrees_at_scale,
    ]
    whole += [] if rehearse else [replays_from_a_graph_on_its_own_stream]
    return found | {check.__name__: partial(check, device, size) for check in whole}


def run_checks(selected):
    failures = 0
    for name, check in selected.items():
        try:
            check()
        except Exception:
            failures += 1
            print(f"FAILED {name}\n{traceback.format_exc(limit=-3)}", flush=True)
    print(f"{len(selected) - failures} passed, {failures} failed")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", choices=["checks", "timings"])
    parser.add_argument(
        "--part", default="1/1", help="i/n runs every n-th check, to share them among processes"
    )
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. --rehearse goes through the steps on the CPU.")
    device = "cpu" if options.rehearse else "cuda"
    print(
        f"torch {torch.__version__} on "
        f"{'the CPU' if options.rehearse else torch.cuda.get_device_name()}"
    )
    torch.manual_seed(0)
    part, parts = map(int, options.part.split("/"))
    selected = dict(list(checks(device, options.rehearse).items())[part - 1 :: parts])
    failures = 0 if options.only == "timings" else run_checks(selected)
    if options.only != "checks":
        gpu_timings.report(device, options.rehearse)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
