"""What takes fresh processes to measure: start-up, peak memory and several ranks."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import torchparzen as tp
from benchmarks.timing import duration, ratio, row, seconds, table


def measure(set_up, statement, **environment):
    """Seconds, and megabytes of peak memory, that a statement adds to a new process."""
    script = f"""
import re, time, torch
{set_up}
def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
open("/proc/self/clear_refs", "w").write("5")
memory, start = status("VmRSS"), time.perf_counter()
{statement}
print(time.perf_counter() - start, status("VmHWM") - memory)
"""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment  # as users have it
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    return map(float, output.split())


def measure_again(set_up, statement):
    """After a first run, which compiles. What that freed is handed back, to be asked for again."""
    trim = "import ctypes; ctypes.CDLL(None).malloc_trim(0)"
    return measure(f"import torchparzen as tp; {set_up}; {statement}; {trim}", statement)


def start_up_and_memory():
    table("In a new process", "Case", "Time", "Peak memory added")

    def report(name, *arguments, how=measure, **environment):
        time, memory = how(*arguments, **environment)
        row(name, duration(time), f"{memory:.0f} MB")

    measure("", "import torchparzen")  # writes its bytecode
    report("import, after torch", "", "import torchparzen")
    data = "import torchparzen as tp; x = torch.randn({}, {}, requires_grad={})".format
    report("first call, 100 × 100", data(100, 2, False), "tp.log_density(x, x)")
    for n, d in [(20_000, 5), (10**6, 2)]:
        with tempfile.TemporaryDirectory() as cache:
            for name in ("compiling", "cached"):
                report(
                    f"first call, {n:,} points, d={d}, {name}",
                    data(n, d, False),
                    "tp.log_density(x, x)",
                    NUMBA_CACHE_DIR=cache,
                )
    step = "tp.log_density(x[:{0}], x[:{0}], method='direct').sum().backward()".format
    report(
        "forward and backward, 100,000 points, d=3, every pair",
        f"{data(10**5, 3, True)}; {step(3000)}",
        step(10**5),
    )
    call = "tp.log_density(x[:{0}], x[-{0}:])".format
    for n in (10**5, 10**6):
        report(f"{n:,} points, d=2", f"{data(n, 2, False)}; {call(30_000)}", call(n))
    head = "s, w = torch.randn(5000, 64), torch.randn(256, 5000, requires_grad=True)"
    shared = {
        "mixture head, 256 × 5,000, d=64, with gradients": (
            f"{data(256, 64, True)}; {head}; s.requires_grad_()",
            "tp.log_density(x[:, None], s, 1.0, log_weights=w).sum().backward()",
        ),
        "vmap(grad) over 20,000 queries on 20,000 samples, d=3": (
            data(20_000, 3, False),
            "torch.vmap(torch.func.grad(lambda q: tp.log_density(q, x, 0.3)))(x)",
        ),
        "condition(...).mean, 20,000 values on 20,000 samples": (
            data(20_000, 2, False),
            "tp.Parzen(x).condition(0, x[:, 0]).mean",
        ),
    }
    for name, (set_up, statement) in shared.items():
        report(name, set_up, statement, how=measure_again)


def held_to_avx2():
    """Each library chooses its instructions when it starts, so it takes a new process."""
    if not torch.cpu.get_capabilities().get("avx512_f"):
        print("\nThe section avx2 is skipped: this processor has no AVX-512 to hold back.")
        return
    limits = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
    }
    script = "from benchmarks import evaluation; evaluation.untuned_sizes('Held to AVX2')"
    subprocess.run([sys.executable, "-c", script], env=os.environ | limits, check=True)


def _rank(rank, size, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
    x, samples = torch.randn(2, 60_000 // size, 3)
    time = min(
        seconds(lambda: tp.distributed.log_density(x, samples, 0.3, method="direct"), 0)
        for _ in range(4)
    )
    if rank == 0:
        Path(folder, "time").write_text(str(time))
    dist.destroy_process_group()


def ranks():
    table(
        "One-thread ranks over gloo: every pair of 60,000 points, d=3", "Ranks", "Time", "Speed-up"
    )
    times = []
    for size in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_rank, (size, folder), nprocs=size)
            times.append(float(Path(folder, "time").read_text()))
        row(size, duration(times[-1]), ratio(times[0] / times[-1]))
