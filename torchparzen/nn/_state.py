"""From a saved state, of any format and perhaps partial, to what a module should take of it.

Nothing here changes a module. A state that cannot be taken raises a `ValueError`.
"""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchparzen._engine import Settings
from torchparzen._estimate.estimate import Estimate
from torchparzen._inputs import as_tensor, require
from torchparzen.nn._parts import OPTIONAL, Parts, kept_logs
from torchparzen.nn._record import ClassifierRecord, DensityRecord, decode

# A shift by this share of the window moves a log density by less than float32's promised error.
HARMLESS_SHIFT = 4e-5

type Entries = dict[str, Any]  # a module's own part of a state, without the prefix


class Update(NamedTuple):
    record: Any  # None if the state has none
    tensors: dict[str, Tensor | None]  # as the module will hold them; None removes one
    missing: list[str]  # what the record says was saved, and is not there


def _tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is a {type(value).__name__}, not a tensor.")
    return as_tensor(value.detach(), name)


def _has_values(*tensors: Tensor | None) -> bool:
    """Not so on the meta device, nor for a subclass, which may be one shard of many."""
    return all(x is None or (type(x) in (Tensor, nn.Parameter) and not x.is_meta) for x in tensors)


def _json_of_format_1(entry: Tensor) -> Any:
    """Format 1 held JSON as one byte an entry."""
    try:
        return json.loads(bytes(entry.round().long().tolist()))
    except TypeError, ValueError:
        raise ValueError(
            "it has format 1, and its settings are damaged. That format does not survive "
            "averaging: load each state into a module, and average the modules' states."
        ) from None


def _density_record(entries: Entries, own: DensityRecord) -> DensityRecord | None:
    if "settings" not in entries:
        return None
    settings = _tensor(entries["settings"], "settings")
    if settings.is_meta:
        return own
    if settings.ndim != 1 or not settings.all():  # the bytes of format 1 held no zero
        return decode(settings, own)
    given = _json_of_format_1(settings)
    given.pop("format", None)
    return own.parse(given | {"optional": [name for name in OPTIONAL if name in entries]})


def density_update(
    entries: Entries, own: Parts, own_record: DensityRecord, slots: dict[str, bool], assign: bool
) -> Update:
    """`slots` says of each tensor that torch loads by its plain name whether it is learned."""
    saved = _density_record(entries, own_record)
    record = saved or own_record
    if record.kernel != own_record.kernel:
        raise ValueError(
            f"it has the {record.kernel} kernel and this module the {own_record.kernel}."
        )
    taken: dict[str, Any] = {x: _tensor(entries[x], x) for x in slots if x in entries}
    if "log_weights" in taken:
        taken["log_weights"] = kept_logs(taken["log_weights"])
    if (samples := taken.get("samples")) is not None:
        if samples.ndim > 1 and (d := samples.shape[-1]) != own.start.shape[-1]:
            raise ValueError(f"it has {d} features and this module {own.start.shape[-1]}.")
        _require_room_for_codes(entries["samples"].dtype, record)
        if saved is not None:  # the module's weights and factors belong to its old rows
            for name in set(OPTIONAL).intersection(slots).difference(saved.optional, taken):
                taken[name] = samples.new_zeros(samples.shape[:-1]) if slots[name] else None
    for name in ("start", "raw_bandwidth") if saved is None else ():
        # Else a matrix could pass for a batch of lengths.
        if name in taken and taken[name].ndim != getattr(own, name).ndim:
            raise ValueError(
                f"{name} has shape {tuple(taken[name].shape)}, and without its settings it must "
                f"suit this module's, of shape {tuple(getattr(own, name).shape)}."
            )
    missing = [x for x in (saved.optional if saved else ()) if x in slots and x not in entries]

    wide = own._replace(**taken)
    wide.check_shapes(record)
    like = _tensor(wide.samples if assign else own.samples, "samples")
    if not assign:
        taken = {name: x if x is None else x.to(like.dtype) for name, x in taken.items()}
    if _has_values(*wide):
        exact = _estimate(wide, record, wide.samples.device)
        if exact.data.samples.element_size() > like.element_size() and not assign:
            _require_same_scores(exact, wide, own._replace(**taken), record)
    if not assign:
        taken = {name: x if x is None else x.to(like.device) for name, x in taken.items()}
    return Update(saved and replace(saved, optional=wide.optional), taken, missing)


def _require_room_for_codes(dtype: torch.dtype, record: DensityRecord) -> None:
    """In half precision a code can be rounded to another, which nothing would show."""
    for coding in record.codings or () if dtype.is_floating_point else ():
        if coding is not None and abs(coding.codes).max() > 2 / torch.finfo(dtype).eps:
            raise ValueError(f"its samples are in {dtype}, which cannot hold their categories.")


def _estimate(parts: Parts, record: DensityRecord, device: torch.device) -> Estimate:
    moved = Parts._make(x if x is None else x.detach().to(device) for x in parts)
    return moved.checked(record).estimate(record, Settings(), may_read=True)


def _require_same_scores(
    exact: Estimate, given: Parts, rounded: Parts, record: DensityRecord
) -> None:
    """Refuse a float64 state whose scores would change if it were rounded to float32."""
    samples, logs, factor, per_sample = exact.tensors
    try:
        its_logs: Any = _estimate(rounded, record, samples.device).data.log_weights
    except ValueError:  # something has left the narrow dtype's range
        harmless = False
    else:
        shifts = rounded.samples.to(samples) - given.samples.to(samples)
        if exact.bandwidth.is_matrix:
            shifts = torch.linalg.solve_triangular(factor, shifts.mT, upper=False).mT
        else:
            shifts = shifts / factor[..., None, :]
        lengths = shifts.norm(dim=-1) / (1 if per_sample is None else per_sample)
        harmless = bool((lengths <= HARMLESS_SHIFT).all()) and (
            logs is None or torch.allclose(its_logs.to(logs), logs, rtol=1e-6, atol=1e-5)
        )
    if not harmless:
        raise ValueError(
            "it holds float64, and rounding it to this module's float32 would change the "
            "scores. Call .double() on the module first, or pass assign=True."
        )


def checked_priors(log_priors: Tensor, count: int, may_read: bool) -> Tensor:
    if log_priors is None or log_priors.shape != (count,):
        shape = None if log_priors is None else tuple(log_priors.shape)
        raise ValueError(f"log_priors has shape {shape}, but there are {count} classes.")
    logs = as_tensor(log_priors, "log_priors")
    if may_read and not abs(logs.detach().max().item()) < 1e20:
        rule = "priors must be finite and not all zero"
        require(logs, logs.abs() < 1e20 if logs.max() < 0 else logs < 1e20, "log_priors", rule)
    return logs


def classifier_update(
    entries: Entries, own: Tensor, own_record: ClassifierRecord, assign: bool
) -> Update:
    """`own` are the module's log priors. Its densities take their own entries."""
    saved = None
    if "_extra_state" in entries:  # format 1
        classes = _json_of_format_1(_tensor(entries["_extra_state"], "_extra_state"))
        saved = own_record.parse({"classes": classes})
    elif "settings" in entries:
        settings = _tensor(entries["settings"], "settings")
        saved = own_record if settings.is_meta else decode(settings, own_record)
    count = len(own_record.classes)
    if saved is not None and len(saved.classes) != count:
        raise ValueError(f"it has {len(saved.classes)} classes and this module {count}.")
    if "log_priors" not in entries:
        return Update(saved, {}, [])
    logs = kept_logs(_tensor(entries["log_priors"], "log_priors"))
    logs = checked_priors(logs, count, _has_values(logs))
    return Update(saved, {"log_priors": logs if assign else logs.to(own.device, own.dtype)}, [])
