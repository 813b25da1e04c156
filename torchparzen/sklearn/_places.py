"""The estimators' `metric`, and places as (latitude, longitude) in radians."""

import math
from typing import Any

import torch
from torch import Tensor

from torchparzen._estimate.directions import from_angles, to_angles
from torchparzen._matching import Names

SLACK = 1 + 1e-6  # a pole that was rounded to float32 lies beyond π/2


def is_haversine(metric: Any, metric_params: dict[str, Any] | None = None) -> bool:
    """Otherwise the metric is Euclidean. Any other raises."""
    params = metric_params or {}
    minkowski = metric in ("minkowski", "p") and params in ({}, {"p": 2})
    if not minkowski and (metric not in ("euclidean", "l2", "haversine") or params):
        raise ValueError(
            f"metric={metric!r} with metric_params={metric_params!r} is not available; use "
            "'euclidean', with a bandwidth for each feature to weight them, or 'haversine'."
        )
    return metric == "haversine"


def _require_radians(places: Tensor, columns: Names | None) -> None:
    wanted = "metric='haversine' takes (latitude, longitude) in radians"
    if places.shape[1] != 2:
        raise ValueError(f"{wanted}, but X has {places.shape[1]} columns.")
    first, second = (str(name).lower() for name in columns or ("", ""))
    if ("lon" in first or "lng" in first) and "lat" in second:
        raise ValueError(f"{wanted}, but the columns of X are {list(columns or ())}; swap them.")
    latitude, longitude = places.abs().amax(0).tolist()
    if latitude <= SLACK * math.pi / 2 and longitude <= SLACK * 2 * math.pi:
        return
    if latitude <= SLACK * 2 * math.pi and longitude <= SLACK * math.pi / 2:
        remedy = "They look like (longitude, latitude); swap the columns."
    else:
        remedy = "They look like degrees; pass np.radians(X), and the bandwidth in radians too."
        remedy += " Swap the columns as well." * (latitude > 90 >= longitude)
    raise ValueError(
        f"{wanted}, within ±π/2 and ±2π, but X reaches {latitude:.4g} and {longitude:.4g}. {remedy}"
    )


def as_directions(places: Tensor, columns: Names | None) -> Tensor:
    """Unit vectors (n, 3) of places (n, 2). The third axis runs through the poles."""
    _require_radians(places, columns)
    return from_angles(places.flip(1))


def as_places(directions: Tensor, from_zero: bool) -> Tensor:
    """Longitudes run from 0 to 2π if `from_zero`, and otherwise from -π to π."""
    longitude, latitude = to_angles(directions).unbind(1)
    return torch.stack([latitude, longitude % math.tau if from_zero else longitude], 1)
