"""Learn a bandwidth for Old Faithful's eruptions, compare it with Scott's rule, and draw both."""

import time

import torch
from matplotlib import pyplot
from plotnine.data import faithful

import torchparzen as tp

device = "cuda" if torch.cuda.is_available() else "cpu"
# Named, because "auto" would spare a data set this small the wait for a compiled kernel.
backend = "triton" if device == "cuda" else "numba"
rows = torch.tensor(faithful.to_numpy(), dtype=torch.float32, device=device)
train, test = rows[torch.arange(len(rows)) % 4 != 0], rows[::4]

times = []
for _ in range(2):
    start = time.perf_counter()
    fit = tp.learn_bandwidth(train, backend=backend, progress=False)
    times.append(time.perf_counter() - start)
print(f"device {device}, back end {tp.plan(None, train, backend=backend).backend}")
print(f"learned from {len(train)} rows in {times[1]:.3f} s ({times[0]:.1f} s with compilation)")

figure, axes = pyplot.subplots(
    1, 2, figsize=(9, 3.4), sharex=True, sharey=True, layout="constrained"
)
bandwidths = {"Scott's rule": tp.select_bandwidth(train), "Learned": fit.bandwidth}
for ax, (name, bandwidth) in zip(axes, bandwidths.items(), strict=True):
    score = tp.log_density(test, train, bandwidth, backend=backend).mean()
    print(f"{name:<13} {bandwidth}  held-out log-likelihood {score:.3f}")
    tp.plot.density(train, bandwidth, ax=ax, levels=[0.5, 0.8, 0.95])
    ax.get_legend().set_loc("lower right")
    ax.set(title=f"{name}: held-out log-likelihood {score:.2f}", xlabel="eruption (minutes)")
axes[0].set(ylabel="waiting time (minutes)", xlim=(0.6, 6), ylim=(30, 108))
figure.savefig("density.png", dpi=110)
print("saved density.png")
