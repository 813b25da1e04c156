"""Other ways to a log density, each from samples and a bandwidth to a function of the queries.

The window is a Gaussian whose deviation is `h` in every direction, unless a kernel is named. The
function does all the set-up at each call, as `log_density` does; a `fitted_` one does it once.
"""

import contextlib
import io
import logging
import math
from functools import partial

import numpy as np
import torch

from benchmarks.comparing import Peer, lazily


def normaliser(samples, h):
    n, d = samples.shape[-2:]
    log_h = h.log() if isinstance(h, torch.Tensor) else math.log(h)
    return d * log_h + (math.log(n) + d / 2 * math.log(2 * math.pi))


def bare_formula(x, samples, h):
    """What one writes without a library."""
    differences = (x / h)[..., :, None, :] - (samples / h)[..., None, :, :]
    return (-0.5 * differences.square().sum(-1)).logsumexp(-1) - normaliser(samples, h)


def product_formula(x, samples, h):
    """The distances from a matrix product, which cancels far from the origin."""
    q, y = x / h, samples / h
    multiply = torch.addmm if x.ndim == 2 else torch.baddbmm
    logs = multiply(-0.5 * y.square().sum(-1)[..., None, :], q, y.mT).logsumexp(-1)
    return logs - 0.5 * q.square().sum(-1) - normaliser(samples, h)


def cdist_formula(x, samples, h):
    exponents = -0.5 * torch.cdist(x / h, samples / h).square()
    return exponents.logsumexp(-1) - normaliser(samples, h)


def compiled(function):
    """For each shape anew, and never with a silent return to eager torch."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for CUDA
    return torch.compile(
        function, dynamic=False, fullgraph=True, isolate_recompiles=True, recompile_limit=64
    )


def in_chunks(function, samples, elements):
    rows = max(1, elements // len(samples))
    return lambda x: function(x) if len(x) <= rows else torch.cat([*map(function, x.split(rows))])


def chunk_size(samples):
    """Pairs at a time: on the CPU they should stay in the cache."""
    return 2**28 if samples.is_cuda else 2**21


def fitted_product(samples, h):
    y = samples / h
    bias, constant = -0.5 * y.square().sum(1), normaliser(y, h)

    def part(q):
        return torch.addmm(bias, q, y.T).logsumexp(1) - 0.5 * q.square().sum(1)

    chunks = in_chunks(part, y, chunk_size(y))
    return lambda x: chunks(x / h) - constant


def chunked_torch(samples, h):
    return lambda x: fitted_product(samples, h)(x)


def compiled_torch(samples, h, formula=bare_formula):
    fused = compiled(formula)
    on_the_cpu = 2 * 10**7 if formula is bare_formula else 5 * 10**6  # a product stores its pairs
    # A chunk scales every sample again, so it needs enough queries to pay for that.
    elements = 2**30 if samples.is_cuda else max(on_the_cpu, 10 * len(samples))
    return in_chunks(lambda x: fused(x, samples, h), samples, elements)


def compiled_product(samples, h):
    return compiled_torch(samples, h, product_formula)


def as_heads(rows, last):
    """One head of attention, with `last` as a further feature. CUDA wants a multiple of eight."""
    rows = torch.cat([rows, last], 1)
    if rows.is_cuda:
        rows = torch.nn.functional.pad(rows, (0, -rows.shape[1] % 8))
    return rows[None, None]


def fitted_attention(samples, h):
    y = samples / h
    keys, constant = as_heads(y, -0.5 * y.square().sum(1, keepdim=True)), normaliser(y, h)

    def evaluate(x):
        q, aten = x / h, torch.ops.aten
        heads = (as_heads(q, q.new_ones(len(q), 1)), keys, keys)
        if x.is_cuda:
            logs = aten._scaled_dot_product_efficient_attention(*heads, None, True, scale=1)[1]
        else:
            logs = aten._scaled_dot_product_flash_attention_for_cpu(*heads, scale=1)[1]
        return logs[0, 0, : len(q)] - 0.5 * q.square().sum(1) - constant

    return evaluate


def flash_attention(samples, h):
    return lambda x: fitted_attention(samples, h)(x)


def lazy_tensor(samples):
    """PyKeOps' `LazyTensor`, quiet, and on the samples' device."""
    with contextlib.redirect_stdout(io.StringIO()):
        import pykeops
        from pykeops.torch import LazyTensor

        pykeops.set_verbose(False)
    if samples.is_cuda and not pykeops.config.gpu_available:
        raise RuntimeError("PyKeOps would fall back to the CPU")
    return LazyTensor


def keops(samples, h):
    LazyTensor = lazy_tensor(samples)

    def evaluate(x):
        exponents = -0.5 * LazyTensor(x[:, None] / h).sqdist(LazyTensor(samples[None] / h))
        return exponents.logsumexp(1)[:, 0] - normaliser(samples, h)

    return evaluate


def jax_kde(samples, h):
    """Its constructor takes a factor of the data's covariance, so the fields are given directly."""
    import jax
    from jax.scipy.stats import gaussian_kde

    n, d = samples.shape

    @jax.jit
    def score(y, x):
        unit, weights = jax.numpy.eye(d, dtype=y.dtype), jax.numpy.full(n, 1 / n, y.dtype)
        fields = (n, y.T, weights, unit * h**2, unit / h**2)
        return gaussian_kde.tree_unflatten(None, fields).logpdf(x.T)

    def part(x):
        with jax.enable_x64(samples.dtype == torch.float64):
            arrays = map(jax.dlpack.from_dlpack, (samples, x.clone()))
            return torch.from_dlpack(score(*arrays).block_until_ready())

    return in_chunks(part, samples, (2**30 if samples.is_cuda else 10**8) // d)


def torch_kde(samples, h):
    from torchkde import KernelDensity

    rows = max(1, 10**7 // samples.numel())
    return lambda x: KernelDensity(bandwidth=h).fit(samples).score_samples(x, batch_size=rows)


def fitted_scipy(samples, h):
    """It takes a factor of the data's covariance, so its window is replaced by a round one."""
    from scipy.stats import gaussian_kde

    kde, unit = gaussian_kde(samples.double().numpy().T, h), np.eye(samples.shape[1])
    kde.covariance, kde.cho_cov = unit * h**2, unit * h
    return kde


def scipy_kde(samples, h):
    return lambda x: fitted_scipy(samples, h).logpdf(x.double().numpy().T)


def sklearn_kde(samples, h, kernel="gaussian", **options):
    from sklearn.neighbors import KernelDensity

    estimator = KernelDensity(bandwidth=h, kernel=kernel, **options)
    return lambda x: estimator.fit(samples.double().numpy()).score_samples(x.double().numpy())


def tuned_sklearn_kde(samples, h, kernel="gaussian"):
    """Allowed the error that we promise in float32, which lets its tree skip far samples."""
    return sklearn_kde(samples, h, kernel, rtol=1e-4, breadth_first=False)


def fft_kde(samples, h, kernel="gaussian", nodes=1024):
    """KDEpy's grid of `nodes` an axis, interpolated linearly."""
    from KDEpy import FFTKDE
    from scipy.ndimage import map_coordinates

    # Its bandwidth is the deviation that the kernel has in one dimension.
    name, deviation, norm = {
        "gaussian": ("gaussian", h, 2),
        "epanechnikov": ("epa", h / 5**0.5, 2),
        "hypercube": ("box", h / 12**0.5, np.inf),
    }[kernel]
    shape = (nodes,) * samples.shape[1]

    def evaluate(x):
        grid, values = FFTKDE(name, deviation, norm).fit(samples.numpy()).evaluate(shape)
        places = (x.numpy() - grid[0]) / (grid[-1] - grid[0]) * (nodes - 1)
        return np.log(map_coordinates(values.reshape(shape), places.T, order=1))

    return evaluate


def hypercube_by_scipy(samples, h):
    from scipy.spatial import KDTree

    def evaluate(x):
        counts = KDTree(samples.numpy(), balanced_tree=False).query_ball_point(
            x.numpy(), h / 2, p=np.inf, workers=torch.get_num_threads(), return_length=True
        )
        return np.log(counts / (len(samples) * h ** samples.shape[1]))

    return evaluate


def hypercube_by_sklearn(samples, h):
    from sklearn.neighbors import KDTree

    def evaluate(x):
        tree = KDTree(samples.numpy(), metric="chebyshev")
        counts = tree.query_radius(x.numpy(), h / 2, count_only=True)
        return np.log(counts / (len(samples) * h ** samples.shape[1]))

    return evaluate


# With the pairs that each is first timed on.
CPU = {
    "torch.compile": (compiled_torch, 1e8),
    "compiled product": (compiled_product, 1e8),
    "flash attention": (flash_attention, 1e8),
    "chunked torch": (chunked_torch, 1e8),
    "PyKeOps": (keops, 2e7),
    "JAX": (jax_kde, 5e6),
    "torch-kde": (torch_kde, 5e6),
    "SciPy": (scipy_kde, 5e6),
    "scikit-learn": (sklearn_kde, 2e6),
    "scikit-learn with rtol": (tuned_sklearn_kde, 2e6),
}
COMPILED = ("torch.compile", "compiled product")
IN_TORCH = ("flash attention", "chunked torch")


def on_part(make, samples, *arguments, pairs=1e8):
    """A peer that is first timed on about this many pairs, or fewer if they have many features."""
    rows = max(50, int(pairs / len(samples) / max(1, samples.shape[1] / 32)))
    return Peer(lazily(make, samples, *arguments), rows)


def gaussians(samples, h, names):
    def peer(name):
        make, pairs = CPU[name]
        if name in COMPILED:  # whole chunks and no lone query, as each shape compiles anew
            rows = max(10, int(pairs / len(samples)))
            return Peer(lazily(make, samples, h), rows, has_set_up=False)
        return on_part(make, samples, h, pairs=pairs)

    return {name: peer(name) for name in names}


def formulas(samples, h):
    """Those that store every pair at once, which is quickest when there are few."""
    named = {"bare formula": bare_formula, "matrix product": product_formula}
    return {name: partial(formula, samples=samples, h=h) for name, formula in named.items()}
