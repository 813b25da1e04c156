"""Other ways to a Gaussian log density, each from samples and a bandwidth to a function."""

import contextlib
import io
import math
from functools import partial

import torch

from benchmarks.timing import seconds


def normaliser(samples, h):
    n, d = samples.shape[-2:]
    return math.log(n) + d * math.log(h * math.sqrt(2 * math.pi))


def bare_formula(x, samples, h):
    """What one writes without a library."""
    n, d = samples.shape[-2:]
    exponents = -0.5 * ((x[..., :, None, :] - samples[..., None, :, :]) / h).square().sum(-1)
    return (
        exponents.logsumexp(-1)
        - math.log(n)
        - d * torch.as_tensor(h * math.sqrt(2 * math.pi)).log()
    )


def in_chunks(function, samples, elements):
    rows = max(1, elements // len(samples))
    return lambda x: torch.cat([function(part) for part in x.split(rows)])


def chunked_torch(samples, h):
    def evaluate(x):
        y = samples / h
        bias = -0.5 * y.square().sum(1)

        def part(q):
            return torch.addmm(bias, q, y.T).logsumexp(1) - 0.5 * q.square().sum(1)

        return in_chunks(part, y, 2**28 if y.is_cuda else 2**21)(x / h) - normaliser(y, h)

    return evaluate


def compiled_torch(samples, h):
    torch.compiler.reset()
    formula = torch.compile(bare_formula, dynamic=False)
    return in_chunks(
        lambda x: formula(x, samples, h), samples, 2**30 if samples.is_cuda else 2 * 10**7
    )


def flash_attention(samples, h):
    def evaluate(x):
        q, y = x / h, samples / h
        keys = torch.cat([y, -0.5 * y.square().sum(1, keepdim=True)], 1)[None, None]
        queries = torch.nn.functional.pad(q, (0, 1), value=1)[None, None]
        logs = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, keys, scale=1
        )[1]
        return logs[0, 0] - 0.5 * q.square().sum(1) - normaliser(y, h)

    return evaluate


def keops(samples, h):
    with contextlib.redirect_stdout(io.StringIO()):
        import pykeops
        from pykeops.torch import LazyTensor

        pykeops.set_verbose(False)
    if samples.is_cuda and not pykeops.config.gpu_available:
        raise RuntimeError("PyKeOps would fall back to the CPU")

    def evaluate(x):
        exponents = -0.5 * LazyTensor(x[:, None] / h).sqdist(LazyTensor(samples[None] / h))
        return exponents.logsumexp(1)[:, 0] - normaliser(samples, h)

    return evaluate


def jax_kde(samples, h):
    import jax
    from jax.scipy.stats import gaussian_kde

    score = jax.jit(lambda y, x: gaussian_kde(y.T, h).logpdf(x.T))

    def part(x):
        return torch.from_dlpack(
            score(
                jax.dlpack.from_dlpack(samples), jax.dlpack.from_dlpack(x.clone())
            ).block_until_ready()
        )

    return in_chunks(part, samples, (2**30 if samples.is_cuda else 10**8) // samples.shape[1])


def torch_kde(samples, h):
    from torchkde import KernelDensity

    return lambda x: (
        KernelDensity(bandwidth=h)
        .fit(samples)
        .score_samples(x, batch_size=max(1, 10**7 // samples.numel()))
    )


def scipy_kde(samples, h):
    from scipy.stats import gaussian_kde

    return lambda x: gaussian_kde(samples.double().numpy().T, h).logpdf(x.double().numpy().T)


def sklearn_kde(samples, h, kernel="gaussian"):
    from sklearn.neighbors import KernelDensity

    fitted = KernelDensity(bandwidth=h, kernel=kernel).fit(samples.double().numpy())
    return lambda x: fitted.score_samples(x.double().numpy())


# With the pairs that each is timed on; its time is then scaled to all the queries.
CPU = {
    "torch.compile": (compiled_torch, 1e8),
    "flash attention": (flash_attention, 1e8),
    "chunked torch": (chunked_torch, 1e8),
    "PyKeOps": (keops, 4e7),
    "JAX": (jax_kde, 1e7),
    "torch-kde": (torch_kde, 1e7),
    "SciPy": (scipy_kde, 1e7),
    "scikit-learn": (sklearn_kde, 1e7),
}


def prepared(name, x, samples, h):
    """A peer's call on some of the queries, and their share of all."""
    make, pairs = CPU[name]
    rows = min(len(x), max(100, int(pairs / len(samples) / max(1, x.shape[1] / 32))))
    return partial(make(samples, h), x[:rows]), rows / len(x)


def time_peers(x, samples, h, names=tuple(CPU)):
    times = {}
    for name in names:
        if name in ("SciPy", "JAX") and len(samples) <= samples.shape[1]:
            continue  # they need a covariance of full rank
        if name == "torch-kde" and samples.shape[1] > 700:
            continue  # its normaliser overflows
        call, share = prepared(name, x, samples, h)
        times[name] = seconds(call, 0.25, warm=name not in ("SciPy", "scikit-learn")) / share
    return times
