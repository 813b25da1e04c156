"""Turn what users pass into tensors, and say what is wrong when that cannot be done."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchparzen._compat import readable, transformed
from torchparzen._frames import read_frame
from torchparzen._tensors import converted, widest_float

type ArrayLike = Any  # a tensor, a NumPy array, a frame or a series, a number or nested lists


def is_plain(value: Any) -> bool:
    """Whether this is a Python number or list, which has no dtype or device of its own."""
    if isinstance(value, list | tuple):
        return not value or is_plain(value[0])
    return isinstance(value, int | float | range)


def has_integers(value: Any) -> bool:
    """Whether this is an array or a series of an integer dtype, which Arrow calls its type."""
    dtype = value.dtype if hasattr(value, "dtype") else getattr(value, "type", "")
    return "int" in str(dtype).lower()


def as_numpy(value: Any, name: str) -> np.ndarray:
    """An array of numbers whose memory torch can share."""
    if (table := read_frame(value, name)) is not None:
        value = table
    elif isinstance(value, Mapping):
        raise TypeError(
            f"{name} cannot be a dict here: its keys are matched only with a frame's column names."
        )
    elif np.ma.is_masked(value):
        value = value.astype(np.result_type(value.dtype, np.float32)).filled(np.nan)
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim and not any(isinstance(x, str) for x in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        found = next(
            (x for x in array.flat if isinstance(x, str)), array.dtype if array.ndim else value
        )
        raise TypeError(f"{name} must be a dense array of numbers, but holds {found!r}.")
    dtype = np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    shareable = array.flags.writeable and all(
        s >= 0 and s % array.itemsize == 0 for s in array.strides
    )
    return array.astype(dtype, copy=not shareable)


def as_tensor(value: ArrayLike, name: str) -> Tensor:
    """A floating tensor of the same values, in at least single precision. It may share memory."""
    if isinstance(value, Tensor):
        tensor = value
    elif isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    elif isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in value):
        return torch.stack(align(**{f"{name}[{i}]": x for i, x in enumerate(value)}))
    elif torch.compiler.is_compiling() and is_plain(value):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    else:
        tensor = torch.from_numpy(as_numpy(value, name))

    if tensor.dtype in (torch.float32, torch.float64) and tensor.layout == torch.strided:
        return tensor
    if tensor.is_complex():
        raise TypeError(f"{name} is complex; pass its real and imaginary parts as two features.")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is sparse; call .to_dense() on it.")
    if tensor.element_size() <= 2:
        return tensor.float()
    floats = tensor.to(widest_float(tensor.device))
    if readable(tensor) and not torch.equal(floats.to(tensor.dtype), tensor):
        raise ValueError(
            f"{name} has integers near {floats.abs().max():.3g} that {floats.dtype} cannot hold; "
            "subtract an offset, or convert them yourself."
        )
    return floats


def is_placed(value: Any) -> bool:
    """Whether this is a tensor or holds one, and so has a device of its own."""
    if isinstance(value, list | tuple):
        return any(isinstance(x, Tensor) for x in value)
    return isinstance(value, Tensor)


def common_format(
    given: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[torch.dtype, torch.device]:
    """The dtype and the device of a call, from its arguments as `given` and as `tensors`."""
    dtypes, owner, device = [], "", None
    for name, tensor in tensors.items():
        value = given[name]
        if value is not tensor and is_plain(value):
            continue
        dtypes.append(tensor.dtype)
        if (value is tensor or is_placed(value)) and (tensor.ndim or not tensor.is_cpu):
            if device is not None and device != tensor.device:
                raise ValueError(
                    f"{owner} is on {device} but {name} is on {tensor.device}; move them to one "
                    "device."
                )
            owner, device = name, tensor.device
    device = device or torch.device("cpu")
    single = dtypes and torch.float64 not in dtypes
    return torch.float32 if single else widest_float(device), device


def align(**given: ArrayLike) -> list[Tensor]:
    """The arguments as tensors of one dtype on one device."""
    tensors = {name: as_tensor(value, name) for name, value in given.items()}
    dtype, device = common_format(given, tensors)
    return [converted(tensor, dtype, device) for tensor in tensors.values()]


def all_finite(tensor: Tensor) -> bool:
    """A sum is much faster than an elementwise test, which is needed only if it overflows."""
    total = (tensor.detach() if tensor.requires_grad else tensor).sum()
    return math.isfinite(total.item()) or bool(tensor.isfinite().all())


def require(tensor: Tensor, valid: Tensor, name: str, rule: str) -> Tensor:
    """Raise unless `valid` holds everywhere; where values cannot be read, put NaN instead."""
    if not readable(valid):
        return tensor.where(valid, math.nan)
    if not valid.all():
        index = (~valid).nonzero()[0].tolist()
        place = f"{name}{index}" if index else name
        value = tensor.expand_as(valid)[tuple(index)].item()
        raise ValueError(f"{place} is {value:g}, but {rule}.")
    return tensor


def require_finite_rows(rows: Tensor, name: str) -> None:
    if readable(rows) and not all_finite(rows):
        *batch, row, column = index = (~rows.isfinite()).nonzero()[0].tolist()
        problem = f" of problem {batch}" if batch else ""
        raise ValueError(
            f"{name} must be finite, but row {row}{problem} holds {rows[tuple(index)].item()} "
            f"in column {column}; drop or fill such rows."
        )


def _all_positive(tensor: Tensor) -> bool:
    if tensor.numel() > 64 or transformed():
        return all_finite(tensor.log())
    return all(0 < value < math.inf for value in tensor.flatten().tolist())  # one step, not three


def require_positive(tensor: Tensor, name: str) -> Tensor:
    if readable(tensor) and _all_positive(tensor.detach()):
        return tensor
    valid = (tensor > 0) & (tensor < math.inf)
    return require(tensor, valid, name, "a bandwidth must be positive and finite")


def as_rows(tensor: Tensor, name: str) -> Tensor:
    """Samples as (*batch, n, d)."""
    if tensor.ndim == 1:
        return tensor[:, None]
    if tensor.ndim == 0 or tensor.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; expected (n,) or (*batch, n, d)."
        )
    return tensor


def require_one_per_row(tensor: Tensor, n: int, name: str) -> None:
    if tensor.ndim == 0 or tensor.shape[-1] != n:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but there are {n} samples; "
            f"give one value for each, as (*batch, {n})."
        )


def as_labels(groups: ArrayLike, n: int, device: torch.device) -> Tensor:
    """Group labels as int64."""
    if not isinstance(groups, Tensor):
        groups = torch.as_tensor(as_numpy(groups, "groups"), device="cpu")
    elif groups.device != device:
        raise ValueError(f"groups is on {groups.device} but samples is on {device}; move one.")
    require_one_per_row(groups, n, "groups")
    if groups.is_floating_point():
        require(groups, groups % 1 == 0, "groups", "a group's label must be an integer")
    return converted(groups.long(), torch.int64, device)
