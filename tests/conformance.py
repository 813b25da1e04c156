"""One suite for every back end and device. It needs only torch and NumPy.

pytest runs it on the CPU, with Triton interpreted; ``benchmarks/gpu.py`` runs it on CUDA.
"""

import contextlib
import importlib
import itertools
import math
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

import torchparzen as tp
from tests import oracle
from torchparzen._engine import backends, dispatch
from torchparzen._engine.grid import fit_grid
from torchparzen._engine.methods import Offer, lattice, levels, pruned
from torchparzen._estimate import estimate, folding

MODULES = {"torch": "dense", "numba": "cpu.backend", "triton": "cuda.backend"}
SIZE_LIMITS = {"numba": "cpu.backend.PRODUCT_WORK", "triton": "SMALL_ON_GPU"}
DTYPES = [torch.float32, torch.float64]
FORMS = ["scalar", "diagonal", "full", "per_sample"]
# These differ from Epanechnikov's kernel in their formula alone, yet Numba compiles for each.
MORE_POLYNOMIALS = ["linear", "biweight", "triweight", "tricube"]
# Every kind of bounds around the unit interval from 3, as (low, high, periodic).
AXES = [
    (3, 4.125, False),
    (2.875, 4.125, True),
    (3, math.inf, False),
    (-math.inf, math.inf, False),
    (-math.inf, 4.125, False),
]


@contextlib.contextmanager
def watching(backend, as_large=True):
    """The sweeps that a back end runs. Small problems take them too, perhaps as large ones do."""
    module = importlib.import_module(f"torchparzen._engine.backends.{MODULES[backend]}")
    with (
        mock.patch.object(backends, "SMALL", 0),
        mock.patch(f"torchparzen._engine.backends.{limit}", 0)
        if as_large and (limit := SIZE_LIMITS.get(backend))
        else contextlib.nullcontext(),
        mock.patch.object(estimate, "log_density_at_once", return_value=None),
        mock.patch.object(module, "run", wraps=module.run) as run,
    ):
        yield run


@contextlib.contextmanager
def launches():
    """The names of the Triton kernels that run."""
    from torchparzen._engine.backends.cuda.launching import Call

    names, run = [], Call.run
    with mock.patch.object(Call, "run", lambda *x: names.append(x[0].kernel.__name__) or run(*x)):
        yield names


@contextlib.contextmanager
def forcing(method, must_run=True):
    """Take a method that the cost model would keep for larger problems, and check that it ran.

    It gives the sweeps that the method ran. Where no lattice fits, pruning takes its place.
    Of "levels", each with more than a few samples takes a lattice if one fits.
    """
    runners = {"pruned": pruned.Pruned, "lattice": lattice.Lattice, "levels": levels.Levels}
    ran, runner = [], runners[method]
    call = runner.__call__

    def dear_unless_few(task, rows):
        return levels.Part(rows, 1e15 * (len(rows) > 4), direct=len(rows) <= 4)

    def best_offer(task, methods):
        offered, pairs = {x.name: x for x in methods if x.serves(task.sweep)}, task.sweep.pairs
        if method == "lattice" and method in offered and lattice.leaves_out_only_itself(task):
            grid = fit_grid(pairs.samples[0], pairs.width[0], 2**21)
            if grid is not None:
                return Offer(offered[method], 1, lambda: lattice.Lattice(grid, task))
        if method == "levels" and "lattice" in offered and lattice.leaves_out_only_itself(task):
            with mock.patch.multiple(levels, _exact_part=dear_unless_few, MAX_NODES=3 * 10**6):
                parts = levels.plan_parts(task)
            return Offer(offered["lattice"], 1, lambda: levels.Levels(parts, task))
        start = partial(pruned.Pruned, task.backend.run, pairs, task.settings)
        return Offer(offered["pruned"], 1, start)

    def worth_planning(sweep, backend, settings):
        return settings.method == "auto" and backend.costs is not None

    with (
        mock.patch.multiple(dispatch, best_offer=best_offer, worth_planning=worth_planning),
        mock.patch.object(runner, "__call__", lambda *given: ran.append(given[1]) or call(*given)),
    ):
        yield ran
    assert ran or not must_run, f"the {method} method never ran"


def evaluate(tensors, kernel, groups=None, axes=None, **options):
    if axes is not None:
        low, high, periodic = zip(*axes, strict=True)
        options |= {"bounds": (low, high), "periodic": periodic}
    form = {
        name: tensors[name] for name in ("scale", "scale_tril", "per_sample") if name in tensors
    }
    options |= {"kernel": kernel, "weights": tensors.get("weights")}
    if "x" in tensors:
        return tp.log_density(tensors["x"], tensors["samples"], tp.Bandwidth(**form), **options)
    return tp.loo_log_density(tensors["samples"], tp.Bandwidth(**form), groups=groups, **options)


def reference(tensors, kernel, groups=None, axes=None, categorical=None, spherical=False, **_):
    if "x" not in tensors:
        groups = torch.arange(tensors["samples"].shape[-2]) if groups is None else groups
    given = {"x": tensors["samples"], "kernel": kernel, "groups": groups} | tensors
    if spherical:
        return oracle.spherical_log_density(**given)
    if categorical:
        return oracle.mixed_log_density(**given, categorical=categorical)
    if axes is None:
        return oracle.log_density(**given)
    widest = tensors["scale"].max() * tensors.get("per_sample", torch.ones(1)).max()
    return oracle.product_log_density(**given, axes=axes, rings=2 + int(8 * widest))


def _log_peak(tensors, kernel):
    form = {
        name: tensors[name] for name in ("scale", "scale_tril", "per_sample") if name in tensors
    }
    origin = torch.zeros_like(tensors["samples"])
    return oracle.log_kernels(origin[..., :1, :], origin, kernel, **form).amax(-1)


def _effect_of_two_ulps(exact, kernel, groups, expected, dtype, centred, options):
    """What the promise allows for the inputs' last places."""
    eps, effect = 2 * torch.finfo(dtype).eps, torch.zeros_like(expected)
    name = "scale" if "scale" in exact else "scale_tril"
    trials = [exact | {name: exact[name] * (1 + sign * eps)} for sign in (1, -1)]
    if centred:
        x, origin = (
            exact.get("x", exact["samples"]),
            exact["samples"].median(-2, keepdim=True).values,
        )
        x = x.clone().requires_grad_()
        labels = None if "x" in exact else torch.arange(x.shape[-2]) if groups is None else groups
        logs = reference(exact | {"x": x}, kernel, labels, **options)
        (slope,) = torch.autograd.grad(logs.nan_to_num(neginf=0).sum(), x)
        effect += (2 * eps * (slope * (x - origin)).abs().sum(-1)).detach()
    for trial in trials:
        effect += (reference(trial, kernel, groups, **options) - expected).abs().nan_to_num(
            0, 0
        ) / 2
    return effect


def check(
    tensors, kernel, dtype, device="cpu", groups=None, gradients=True, centred=False, **options
):
    """Hold values and gradients to the accuracy promise.

    With `centred`, allow for rounding after centring too, which only some paths do.
    """
    exact = {name: x.to(dtype).double() for name, x in tensors.items()}
    ours = {
        name: x.to(device, dtype, copy=True).requires_grad_(gradients) for name, x in exact.items()
    }
    result = evaluate(ours, kernel, None if groups is None else groups.to(device), **options)
    leaves = {name: x.clone().requires_grad_(gradients) for name, x in exact.items()}
    expected = reference(leaves, kernel, groups, **options)
    assert (result.dtype, result.shape) == (dtype, expected.shape)

    found, finite = result.detach().cpu().double(), expected.isfinite()
    assert torch.equal(found == -math.inf, ~finite), "the densities are zero in different places"
    allowed = oracle.allowance(expected.detach(), dtype, _log_peak(exact, kernel))
    allowed += _effect_of_two_ulps(
        exact, kernel, groups, expected.detach(), dtype, centred, options
    )
    excess = ((found - expected.detach()).abs() / allowed)[finite]
    assert (excess <= 1).all(), f"the error is {excess.max():.2f} times the promise"
    if not gradients:
        return result

    upstream = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)).double()
    wanted = torch.autograd.grad(expected, list(leaves.values()), upstream * finite)
    actual = torch.autograd.grad(result, list(ours.values()), upstream.to(result))
    for name, want, got in zip(leaves, wanted, actual, strict=True):
        error = (got.cpu() - want).norm()
        assert error <= (1e-3 if dtype == torch.float32 else 1e-8) * want.norm(), (
            f"{name}: {error / want.norm():.2e}"
        )
    return result


class Case(NamedTuple):
    kernel: str
    form: str
    dtype: torch.dtype
    d: int = 4
    m: int = 67
    n: int = 133
    batch: tuple = ()
    weighted: bool = False
    scoring: str = "queries"  # or "loo", or "groups"
    method: str = "direct"
    small: bool = False  # whether to run as a problem of this size would, not as a large one
    bounded: bool = False  # whether the features take the `AXES` in turn, summed inside each pair
    codes: int = 0  # how many of the first features are categorical
    spherical: bool = False

    def __str__(self):
        return "-".join(str(field).removeprefix("torch.") for field in self).replace(" ", "")

    def tensors(self):
        generator = torch.Generator().manual_seed(self.d + self.n)

        def uniform(*shape):
            return torch.rand(*self.batch, *shape, generator=generator, dtype=torch.float64)

        d = self.d
        # Wide enough that most queries have samples inside a compact kernel.
        size = (
            1.4
            if self.kernel == "hypercube"
            else 0.42 * d**0.5
            if self.kernel in oracle.PROFILES
            else 0.3
        )
        size /= 8 if self.method in ("pruned", "lattice", "levels") else 1
        tensors = {"samples": uniform(self.n, d) + 3}
        if self.scoring == "queries":
            tensors["x"] = 1.1 * uniform(self.m, d) + 3
        for points in tensors.values():
            codes = points[..., : self.codes]
            codes.copy_((3.2 * (codes - 3)).floor() * torch.arange(1, self.codes + 1))
        if self.form == "scalar":
            tensors["scale"] = torch.tensor(size)
        elif self.form == "full":
            tensors["scale_tril"] = size * (torch.eye(d) + (uniform(d, d) - 0.5).tril() / d)
        else:
            tensors["scale"] = size * (0.8 + 0.4 * uniform(d))
        if self.form == "full":
            tensors["scale_tril"][..., : self.codes] *= torch.eye(d)[:, : self.codes]
        if self.spherical:  # rows of any norm in any direction, and one length for each problem
            tensors = {name: x - 3.5 for name, x in tensors.items() if name != "scale"}
            tensors["scale"] = size * (0.8 + 0.4 * uniform(1)) if self.batch else torch.tensor(size)
        if self.form == "per_sample":
            tensors["per_sample"] = 0.7 + 0.6 * uniform(self.n)
        if self.weighted:
            tensors["weights"] = (8 * uniform(self.n)).exp()
        return tensors

    def run(self, backend, device="cpu"):
        if self.method == "at once":
            with launches() as names:
                check(self.tensors(), self.kernel, self.dtype, device, backend=backend)
            assert names == ["evaluate", "pull"]
            return
        groups = torch.arange(self.n) * 7 % 5 if self.scoring == "groups" else None
        route = contextlib.nullcontext() if self.method == "direct" else forcing(self.method)
        axes = [AXES[k % len(AXES)] for k in range(self.d)] if self.bounded else None
        with (
            route as routed,
            watching(backend, not self.small) as sweeps,
            mock.patch.object(folding, "MOST_LISTED", 0),
        ):
            check(
                self.tensors(),
                self.kernel,
                self.dtype,
                device,
                groups,
                centred=self.form == "full",
                axes=axes,
                categorical=list(range(self.codes)) or None,
                spherical=self.spherical,
                backend=backend,
            )
        ran = routed or [call.args[0] for call in sweeps.call_args_list]
        replays = self.weighted or self.form == "per_sample" or self.kernel not in oracle.FLAT
        assert {sweep.owns_samples for sweep in ran} == {False, replays}
        assert {sweep.pairs.limits is not None for sweep in ran} == {self.bounded}
        assert {sweep.code_count for sweep in ran} == {self.codes}
        if self.method not in ("lattice", "levels"):
            trees = {call.args[0].tree is not None for call in sweeps.call_args_list}
            assert trees == {self.method == "pruned"}


def _dtypes_for(kernel, form, backend, brief):
    if brief and backend == "triton" and kernel != "gaussian":
        # A kernel still meets each dtype with weights and without.
        return [DTYPES[(oracle.KERNELS.index(kernel) + FORMS.index(form) // 2) % 2]]
    if brief and backend == "numba" and kernel in MORE_POLYNOMIALS:
        return [torch.float32]
    return DTYPES


def _direct_cases(backend, brief):
    for kernel, form in itertools.product(oracle.KERNELS, FORMS):
        for dtype in _dtypes_for(kernel, form, backend, brief):
            yield Case(kernel, form, dtype, weighted=form in ("diagonal", "per_sample"))
    for kernel, dtype in itertools.product(["gaussian", "hypercube", "epanechnikov"], DTYPES):
        yield Case(kernel, "per_sample", dtype, m=4, n=4, batch=(4,), weighted=True)
        yield Case(kernel, "full", dtype, batch=(2, 2), m=5, n=70)
        yield Case(kernel, "diagonal", dtype, scoring="loo")
        yield Case(kernel, "per_sample", dtype, scoring="groups", weighted=True)
        yield Case(kernel, "diagonal", dtype, d=17, m=66, n=70)
    for kernel in ("gaussian", "exponential", "student", "epanechnikov"):
        yield Case(kernel, "per_sample", torch.float32, d=70, n=70, scoring="groups", weighted=True)
    for d in (1, 2, 3, 13, 300):
        yield Case("gaussian", "diagonal", torch.float32, d=d, m=65, n=70)
    yield Case("student", "diagonal", torch.float32, d=300, m=65, n=70)
    many = 1031 if brief and backend == "triton" else 10_007
    yield Case("gaussian", "scalar", torch.float32, m=3, n=many, weighted=True)
    yield Case("gaussian", "scalar", torch.float32, m=1, n=1)


def _bounded_cases(backend):
    many = backend != "triton"  # whose interpreter is slow
    sizes = {"m": 67 if many else 5, "n": 70 if many else 6, "bounded": True}
    for dtype in DTYPES:
        yield Case("gaussian", "per_sample", dtype, 5, **sizes, weighted=True, scoring="groups")
    yield Case("hypercube", "per_sample", torch.float32, 5, **sizes, weighted=True)
    yield Case(
        "gaussian",
        "diagonal",
        torch.float32,
        35 if many else 2,
        5,
        6,
        (2,),
        small=True,
        bounded=True,
    )


def _coded_cases(backend):
    sizes = {"m": 9, "n": 20} if backend == "triton" else {}  # whose interpreter is slow
    yield Case("gaussian", "diagonal", torch.float32, 4, 70, 150, codes=2)
    yield Case("gaussian", "full", torch.float64, **sizes, batch=(2,), codes=1, small=True)
    yield Case("gaussian", "diagonal", torch.float32, d=20, m=66, n=20, codes=3)
    yield Case("student", "per_sample", torch.float64, **sizes, scoring="groups", codes=1)
    yield Case("epanechnikov", "diagonal", torch.float32, **sizes, codes=1)
    yield Case("hypercube", "diagonal", torch.float32, **sizes, weighted=True, codes=2)
    if backend != "torch":
        yield Case("gaussian", "scalar", torch.float32, 3, 70, 150, method="pruned", codes=1)


def _spherical_cases(backend):
    sizes = {"spherical": True} | ({"m": 9, "n": 20} if backend == "triton" else {})
    yield Case("gaussian", "scalar", torch.float32, 3, **sizes, batch=(2,))
    yield Case("gaussian", "per_sample", torch.float64, **sizes, weighted=True, scoring="groups")
    yield Case("gaussian", "per_sample", torch.float32, 70, **sizes, weighted=True)
    if backend != "torch":
        yield Case("gaussian", "scalar", torch.float32, 2, 70, 150, method="pruned", spherical=True)


def _routed_cases(backend, brief):
    sizes = {"d": 2, "m": 150, "n": 300 if brief and backend == "triton" else 600}
    yield Case("student", "per_sample", torch.float32, 2, 70, 300, method="pruned")
    for kernel in ("gaussian", "exponential", "hypercube", "epanechnikov"):
        yield Case(kernel, "diagonal", torch.float32, **sizes, method="pruned")
        yield Case(
            kernel,
            "per_sample",
            torch.float32,
            **sizes,
            weighted=True,
            scoring="groups",
            method="pruned",
        )
    yield Case("gaussian", "full", torch.float64, **sizes, batch=(2,), method="pruned")
    for dtype in DTYPES:
        yield Case("gaussian", "diagonal", dtype, 1, 150, 300, weighted=True, method="lattice")
        yield Case("gaussian", "scalar", dtype, 1, 150, 300, scoring="loo", method="lattice")
    yield Case("gaussian", "diagonal", torch.float32, 2, 50, 90, weighted=True, method="lattice")
    yield Case("gaussian", "diagonal", torch.float64, 2, 9, 20, weighted=True, method="lattice")
    yield Case("gaussian", "diagonal", torch.float32, 3, 9, 17, method="lattice")
    yield Case("gaussian", "per_sample", torch.float64, 1, 60, 90, weighted=True, method="levels")
    yield Case("gaussian", "per_sample", torch.float32, 1, n=90, scoring="loo", method="levels")
    yield Case("gaussian", "per_sample", torch.float32, 2, 9, 17, method="levels")


def _small_cases():
    """Triton reads these from the caller's tensors."""
    sizes = {"m": 11, "n": 131, "small": True}
    yield Case("gaussian", "scalar", torch.float32, d=2, **sizes)
    yield Case("gaussian", "diagonal", torch.float32, d=17, **sizes, weighted=True)
    yield Case("gaussian", "full", torch.float64, **sizes, batch=(2,))
    yield Case("epanechnikov", "diagonal", torch.float32, d=3, **sizes)
    yield Case("hypercube", "per_sample", torch.float32, **sizes, weighted=True)
    yield Case("exponential", "per_sample", torch.float32, **sizes, scoring="groups")
    sizes["method"] = "at once"
    yield Case("student", "diagonal", torch.float32, d=6, **sizes | {"n": 20}, weighted=True)
    yield Case("gaussian", "scalar", torch.float32, d=2, **sizes)
    yield Case("gaussian", "diagonal", torch.float64, d=3, **sizes, batch=(2,), weighted=True)
    yield Case("gaussian", "diagonal", torch.float32, d=35, **sizes | {"n": 13}, weighted=True)
    yield Case("exponential", "diagonal", torch.float64, d=5, **sizes | {"n": 20}, scoring="loo")
    yield Case("epanechnikov", "diagonal", torch.float32, d=3, **sizes)


def cases(backend, brief=False):
    """With `brief`, fewer and smaller ones where interpreting or compiling takes long."""
    routed = _routed_cases(backend, brief) if backend != "torch" else ()
    small = _small_cases() if backend == "triton" else ()
    return [
        *_direct_cases(backend, brief),
        *_bounded_cases(backend),
        *_coded_cases(backend),
        *_spherical_cases(backend),
        *routed,
        *small,
    ]


def hard_inputs(features=(4, 20)):
    """Problems on which the usual shortcuts fail, as (name, kernel, tensors)."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    one = torch.tensor(1.0)
    for d in features:
        samples, x = normal(80, d), normal(70, d)
        sides = torch.where(torch.arange(80) % 2 == 0, 300.0, -300.0)[:, None]
        wide = {"scale": one, "weights": 10 ** (-30 * torch.rand(80, generator=generator)).double()}
        yield f"far tail, d={d}", "gaussian", {"x": 1000 * x, "samples": samples, "scale": one}
        yield (
            f"far from the origin, d={d}",
            "gaussian",
            {"x": x + 1e5, "samples": samples + 1e5, "scale": one},
        )
        yield (
            f"far clusters, d={d}",
            "gaussian",
            {"x": x + sides[:70], "samples": samples + sides, "scale": one},
        )
        yield (
            f"tiny units, d={d}",
            "gaussian",
            {"x": x * 1e-22, "samples": samples * 1e-22, "scale": one * 1e-22},
        )
        yield (
            f"huge units, d={d}",
            "gaussian",
            {"x": x * 1e22, "samples": samples * 1e22, "scale": one * 1e22},
        )
        yield f"wide weights, d={d}", "gaussian", {"x": x, "samples": samples, **wide}
        yield f"long tail, d={d}", "student", {"x": 1000 * x, "samples": samples, "scale": one}
        outlier = torch.cat([samples, torch.full((1, d), 1e9)])
        yield f"one outlier, d={d}", "gaussian", {"x": x, "samples": outlier, "scale": one}
        yield (
            f"at the samples, d={d}",
            "exponential",
            {"x": samples, "samples": samples, "scale": one},
        )
    grid = torch.cartesian_prod(*[torch.arange(4.0)] * 4)
    yield (
        "faces on a grid",
        "hypercube",
        {"x": grid[::3] * 49, "samples": grid * 49, "scale": one * 98},
    )
    yield (
        "faces on decimals",
        "hypercube",
        {"x": grid[::3] / 10, "samples": grid / 10 - 0.1, "scale": one / 5},
    )
    yield (
        "spheres on a grid",
        "tophat",
        {"x": grid[::3] * 7, "samples": grid * 7, "scale": one * 14},
    )


def run_hard_input(kernel, tensors, dtype, backend, device="cpu"):
    with watching(backend) as sweeps:
        check(tensors, kernel, dtype, device, centred=backend == "triton", backend=backend)
    assert sweeps.called
