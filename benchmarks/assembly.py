"""Compile the Triton kernels ahead of time, with no GPU, and read their machine code.

Run as a script, it reports the instructions that the inner loop spends on each pair.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from torchparzen._engine import backends
from torchparzen._engine.backends.cuda import layout, tilings
from torchparzen._engine.backends.cuda.backend import prepare
from torchparzen._engine.folds import LIMITS
from torchparzen._engine.problem import Pairs
from torchparzen._engine.sweep import Drift, Sweep, Tree, Upstream
from torchparzen._kernels import KERNELS

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, "gfx942": 64 * 1024}  # for a program


class Variant(NamedTuple):
    kernel: str = "gaussian"
    d: int = 3
    dtype: torch.dtype = torch.float32
    first: bool = False
    second: bool = False
    replay: str = ""  # the side that a replay owns, "queries" or "samples"
    extras: bool = False  # weights, per-sample factors and groups
    pruned: bool = False
    columns: int = 0  # of values
    pair_weights: bool = False
    drift: tuple[str, ...] = ()  # the operands that drift
    small: bool = False  # whether it may run as a small problem
    live: bool = False  # whether the number of queries is left on the device
    bounded: bool = False
    codes: int = 0  # whose unlike sums are wanted with the second moments

    def launch(self, *sizes, **named):
        """The launch that does most of the work."""
        return next(x for x in self.launches(*sizes, **named) if x.kernel.__name__ == "sweep")

    def launches(self, m=300, n=700, batch=1, shared=False, card=90):
        """With `shared`, only the queries have a batch."""

        def ones(*shape):
            return torch.ones(1 if shared else batch, *shape, dtype=self.dtype)

        d, owns_samples = self.d, self.replay == "samples"
        pairs = Pairs(
            ones(m, d).expand(batch, m, d),
            ones(n, d),
            ones(d),
            values=ones(n, self.columns) if self.columns else None,
            pair_log_weights=ones(m, n) if self.pair_weights else None,
            limits=ones(d, LIMITS) if self.bounded else None,
        )
        if f := self.codes:
            pairs = pairs._replace(
                query_codes=ones(m, f), sample_codes=ones(n, f), penalties=ones(f)
            )
        if self.extras:
            pairs = pairs._replace(log_weights=ones(n), stretch=ones(n))
            pairs = pairs._replace(query_groups=ones(m).long(), sample_groups=ones(n).long())
        value_gain = ones(m, self.columns) if self.columns else None
        rates = {name: torch.ones_like(getattr(pairs, name)) for name in self.drift}
        box, column = ones(32, d)[0], ones(32)[0]
        sweep = Sweep(
            KERNELS[self.kernel],
            pairs,
            Upstream(ones(m), ones(m), ones(m), value_gain) if self.replay else None,
            Drift(ones(m), ones(m), **rates) if rates else None,
            owns_samples,
            self.first,
            self.second,
            carried=self.columns > 0 and self.replay != "queries",
            terms=self.pair_weights and owns_samples,
            unlike=self.codes > 0 and self.second,
            tree=Tree(box, box, column, column, column.long(), 1e-9) if self.pruned else None,
            live=torch.tensor(m) if self.live else None,
        )
        with (
            mock.patch.object(backends, "SMALL_ON_GPU", backends.SMALL_ON_GPU * self.small),
            mock.patch.object(tilings, "shared_bytes", return_value=SHARED_BYTES[card]),
        ):
            return prepare(sweep, layout.needs_products(sweep)).calls


def target_of(capability):
    """An NVIDIA card by its capability, such as 90, or an AMD one by name, such as "gfx942"."""
    if isinstance(capability, str):
        return GPUTarget("hip", capability, 64)
    return GPUTarget("cuda", capability, 32)


def specialise(launch, capability):
    """What Triton's own launcher would compile for these arguments."""
    kernel, target = launch.kernel, target_of(capability)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, options = bind(**launch.arguments, **launch.options)
    options, *source = kernel._pack_args(backend, launch.options, bound, specialisation, options)
    return ASTSource(kernel, *source), target, options


class Compiled(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    code: list[tuple[int, str]]  # address and instruction


def compile_for(launch, capability):
    source, target, options = specialise(launch, capability)
    binary = triton.compile(source, target=target, options=options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    code = [(int(at, 16), op) for at, op in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)]
    return Compiled(registers, stack, binary.metadata.shared, code)


def instructions_per_pair(launch, compiled):
    """The last innermost loop that takes terms, over the pairs that one thread does in it."""
    jumps = [(re.search(r"BRA\b.*0x([0-9a-f]+)", op), at) for at, op in compiled.code]
    loops = [(int(jump[1], 16), at) for jump, at in jumps if jump and int(jump[1], 16) < at]
    inner = [a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    powers = [at for at, op in compiled.code if "EX2" in op]
    summing = [loop for loop in inner if any(loop[0] <= at <= loop[1] for at in powers)]
    start, stop = summing[-1] if summing else max(inner, key=lambda loop: loop[1] - loop[0])
    form = launch.arguments["form"]
    pairs = form.own.value * form.others.value
    return (
        sum(start <= at <= stop for at, _ in compiled.code)
        * 32
        * launch.options["num_warps"]
        / pairs
    )


def main():
    cases = {
        **{f"Gaussian, d={d}": Variant(d=d) for d in (1, 2, 3, 8, 15)},
        "Gaussian, d=3, with the queries' gradient": Variant(first=True),
        "Gaussian, d=3, with the bandwidth's gradient": Variant(second=True),
        "Gaussian, d=3, the samples' gradient": Variant(first=True, replay="samples"),
        "Epanechnikov, d=3": Variant("epanechnikov"),
        "exponential, d=3": Variant("exponential"),
        **{f"Gaussian, d=3, values, c={c}": Variant(columns=c) for c in (1, 4, 16, 32)},
        "Gaussian, d=3, values, c=4, the samples' and values' gradients": Variant(
            first=True, replay="samples", columns=4
        ),
        "Gaussian, d=3, a weight for each pair": Variant(pair_weights=True),
        "Gaussian, d=3, second derivative in the queries": Variant(
            first=True, replay="queries", drift=("queries",)
        ),
        "Gaussian, d=3, second derivative in the samples and bandwidth": Variant(
            first=True, second=True, replay="samples", drift=("samples", "width")
        ),
    }
    print(f"Triton {triton.__version__}, sm_90, float32\n")
    print("| Sweep | Instructions a pair | Registers |\n|---|---|---|")
    for name, variant in cases.items():
        launch = variant.launch()
        compiled = compile_for(launch, 90)
        print(f"| {name} | {instructions_per_pair(launch, compiled):.1f} | {compiled.registers} |")


if __name__ == "__main__":
    main()
