"""Read the targets of a regression: one number for each row, or several."""

from typing import Any, NamedTuple

from torch import Tensor

from torchparzen._frames import column_names, row_index
from torchparzen._inputs import ArrayLike, as_tensor, common_format, require_finite_rows
from torchparzen._matching import by_row, row_order
from torchparzen._tensors import broadcast_batches, converted


class Targets(NamedTuple):
    values: Tensor  # (*batch, n, t)
    is_single: bool  # they came with no axis of targets


def read_targets(
    targets: ArrayLike, rows: Tensor, index: Any, name: str = "targets", owner: str = "samples"
) -> Targets:
    """In the dtype and on the device of `rows` (*batch, n, d), and in the order of their `index`.

    The number of axes alone says whether there are several targets, so no sizes that happen to be
    equal can change the meaning.
    """
    if targets is None:
        raise TypeError(f"{name} is None; give a number for each row of {owner}.")
    is_frame = column_names(targets, name) is not None
    if not is_frame:
        targets = by_row(targets, index, name, owner)
    elif (order := row_order(row_index(targets), index, name, owner)) is not None:
        targets = targets.take(order)
    values = as_tensor(targets, name)
    common_format({owner: rows, name: targets}, {owner: rows, name: values})  # checks the devices
    shape, n = tuple(values.shape), rows.shape[-2]
    is_single = values.ndim < rows.ndim and not is_frame
    values = converted(values[..., None] if is_single else values, rows.dtype, rows.device)
    if values.ndim < 2 or values.shape[-2] != n or values.shape[-1] == 0:
        batch = "".join(f"{size}, " for size in rows.shape[:-2])
        raise ValueError(
            f"{name} has shape {shape}, but {owner} has {n} rows; give one target as "
            f"{(*rows.shape[:-2], n)}, or t of them as ({batch}{n}, t)."
        )
    if values.ndim > 2:
        broadcast_batches(**{owner: rows.shape[:-2], name: values.shape[:-2]})
    require_finite_rows(values, name)
    return Targets(values, is_single)
