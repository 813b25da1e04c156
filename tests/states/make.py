"""Save a module of each kind, with its scores: `python -m tests.states.make FORMAT`.

Run it again whenever the state changes, until that format is released, and never after. A kind
that is added here needs no place in the older files. Commit 70fa425 wrote kinds-1.safetensors.
"""

import math
import sys
from pathlib import Path

import pandas as pd
import safetensors.torch
import torch

import torchparzen as tp


def frame(rows, columns=("größe", 'a "b"')):
    return pd.DataFrame(rows.numpy(), columns=list(columns))


def kinds():
    """For each name a module, with queries that show whether all of it was loaded."""
    torch.manual_seed(0)
    rows, x, weights = torch.rand(8, 2), torch.rand(3, 2), torch.arange(8.0)
    tril = torch.tensor([[0.3, 0], [0.1, 0.2]])
    density, classifier = tp.nn.ParzenDensity, tp.nn.ParzenClassifier
    mixed = frame(rows).assign(
        kind=pd.Categorical(["né", "b"] * 4, ["né", "unseen", "b"]),
        size=pd.Categorical(list("SMLMSSLM"), list("SML"), ordered=True),
        code=[3, 7, -2, 7] * 2,
        flag=rows[:, 0].numpy() > 0.5,
    )
    asked = mixed.iloc[:3, ::-1].astype({"kind": str, "size": str})
    return {
        "one feature": (density(rows[:, 0], 0.2, bounds=(0, math.inf)), x[:, 0]),
        "columns": (
            density(frame(rows), [0.1, 0.4], weights=weights),
            frame(x, ('a "b"', "größe")),
        ),
        "batch": (density(rows.view(2, 4, 2).double(), 2.0, kernel="biweight"), x),
        "everything": (
            density(
                rows,
                tp.Bandwidth(scale_tril=tril, per_sample=1 + rows[:, 0]),
                structure="covariance",
                learn_samples=True,
                learn_weights=True,
                weights=weights,
                bounds=(0, 1),
                periodic=[True, False],
            ),
            x,
        ),
        "classes": (
            classifier(frame(rows), ["né", "b", "c", "b"] * 2, 0.3, priors=[1, 0, 3]),
            frame(x, ('a "b"', "größe")),
        ),
        "mixed": (
            density(mixed, structure="full", categorical="code", bounds={"größe": (0, 1)}),
            asked,
        ),
        "mixed classes": (classifier(mixed, [0, 0, 1, 1] * 2, 0.5, categorical="code"), asked),
        "directions": (density(rows - 0.5, 0.4, learn_samples=True, spherical=True), x),
    }


if __name__ == "__main__":
    saved = {}
    for name, (module, queries) in kinds().items():
        with torch.no_grad():
            for parameter in module.parameters():
                parameter += 0.1 * torch.rand_like(parameter)
            saved[f"{name}/scores"] = module(queries)
        saved |= module.state_dict(prefix=f"{name}/state/")
    safetensors.torch.save_file(saved, Path(__file__).parent / f"kinds-{sys.argv[1]}.safetensors")
