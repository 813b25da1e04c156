"""The bandwidth as a value."""

import math
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchparzen._bandwidth.matrices import checked_tril, cholesky_factor, rows_as_columns
from torchparzen._compat import readable
from torchparzen._frames import column_names, row_index
from torchparzen._inputs import (
    ArrayLike,
    as_numpy,
    as_tensor,
    common_format,
    is_placed,
    is_plain,
    require_one_per_row,
    require_positive,
)
from torchparzen._kernels import get_kernel
from torchparzen._matching import Names, column_order, feature_names, row_order, stack_features
from torchparzen._tensors import broadcast_batches, converted, exact_matmul


class Scalable:
    """Multiplication and division by a factor, which give a `Bandwidth`."""

    # NumPy and pandas then leave ``array * bandwidth`` to this class.
    __array_ufunc__ = None
    __pandas_priority__ = 5000

    def __mul__(self, factor: ArrayLike) -> Bandwidth:
        return _scaled(as_bandwidth(self), factor, torch.mul)

    __rmul__ = __mul__

    def __truediv__(self, factor: ArrayLike) -> Bandwidth:
        return _scaled(as_bandwidth(self), factor, torch.div)


class Bandwidth(Scalable):
    """The size and shape of the window, as lengths in the data's units.

    Sample ``i`` gets the window ``per_sample[i] * L``, where ``L`` is `scale_tril` or the
    diagonal matrix of `scale`. Gradients flow to the tensors that it was built from.

    One that is built from a dict, a Series or a frame, or chosen for a frame, keeps the labels
    in `columns` and `index`. They are matched with those of the samples that it is used with.

    Multiplying or dividing by a positive number, or by one for each feature, gives a bandwidth
    with the lengths scaled and the same labels and per-sample factors. A categorical feature's
    length is scaled like any other.

    Parameters
    ----------
    scale : float or array of shape (*batch, d), optional
        One length, or one for each feature.
    scale_tril : array of shape (*batch, d, d), optional
        A lower triangular matrix with a positive diagonal. Excludes `scale`.
    per_sample : array of shape (*batch, n), optional
        A positive factor for each sample.

    Attributes
    ----------
    per_sample : Tensor of shape (*batch, n) or None
        The factors, if there are any.
    columns : tuple or None
        The names of the features, if they are known.
    index : pandas.Index or None
        The labels of the rows that `per_sample` is for, if they are known.

    Examples
    --------
    >>> tp.Bandwidth.from_covariance([[4.0, 1.0], [1.0, 9.0]]).scale
    tensor([2., 3.], dtype=torch.float64)
    >>> tp.Bandwidth(scale={"height": 4.0, "weight": 6.0}) / 2
    Bandwidth(scale=[2, 3], columns=['height', 'weight'])
    """

    factor: Tensor  # the scale, or the matrix L if `is_matrix`
    is_matrix: bool
    is_placed = True  # unless built from arrays, which go to the data's device
    is_plain: bool  # built from Python numbers, so it takes the data's dtype and device
    per_sample: Tensor | None
    columns: Names | None = None  # the names of the features
    index: Any = None  # the labels of the rows that `per_sample` is for
    _needs_names = False  # it came from a dict, whose order means nothing
    _length: float | None = None  # what every entry of `factor` is, if the host knows it

    def __init__(
        self,
        *,
        scale: ArrayLike | None = None,
        scale_tril: ArrayLike | None = None,
        per_sample: ArrayLike | None = None,
    ) -> None:
        if scale is not None and scale_tril is not None:
            raise ValueError("Give Bandwidth either scale or scale_tril, not both.")
        if scale is None and scale_tril is None and per_sample is None:
            raise ValueError("Give Bandwidth a scale, a scale_tril or per_sample factors.")
        self.is_matrix = scale_tril is not None
        name = "scale_tril" if self.is_matrix else "scale"
        given = {name: scale_tril if self.is_matrix else 1.0 if scale is None else scale}
        if not isinstance(given[name], Tensor | float):
            self.columns = feature_names(given[name], "bandwidth")
            if isinstance(scale, Mapping):
                given[name] = stack_features(list(scale.values()), "bandwidth")
                self._needs_names = True
            elif self.is_matrix:
                given[name] = rows_as_columns(scale_tril, name)
        if per_sample is not None:
            self.index = row_index(per_sample)
            if self.index is not None and per_sample.ndim == 2:
                self.index = per_sample.columns
            given["per_sample"] = per_sample
        self.is_plain = all(is_plain(value) for value in given.values())
        self.is_placed = any(map(is_placed, given.values()))
        tensors = {key: as_tensor(value, f"bandwidth {key}") for key, value in given.items()}
        self.factor, self.per_sample = tensors[name], None

        if per_sample is not None:
            if isinstance(per_sample, Tensor) and not (self.factor.ndim or self.factor.is_cpu):
                self.factor = given[name] = tensors[name] = self.factor.to(per_sample.device)
            dtype, device = common_format(given, tensors)
            self.factor = converted(self.factor, dtype, device)
            self.per_sample = require_positive(
                converted(tensors["per_sample"], dtype, device), "per_sample"
            )
        if self.is_matrix:
            self.factor = checked_tril(self.factor)
        elif not (isinstance(scale, int | float) and 0 < scale < math.inf):
            self.factor = require_positive(self.factor, "bandwidth")

    @classmethod
    def from_covariance(cls, covariance: ArrayLike) -> Bandwidth:
        """The bandwidth whose ``L Lᵀ`` is this matrix: for the Gaussian, the kernel's covariance.

        Parameters
        ----------
        covariance : array of shape (*batch, d, d)
            Symmetric and positive definite. A data frame's column names are kept.
        """
        bandwidth = cls.unchecked(cholesky_factor(covariance), is_matrix=True)
        bandwidth.is_placed = is_placed(covariance)
        bandwidth.is_plain = is_plain(covariance)
        bandwidth.columns = column_names(covariance, "covariance")
        return bandwidth

    @classmethod
    def unchecked(
        cls, factor: Tensor, is_matrix: bool = False, per_sample: Tensor | None = None
    ) -> Bandwidth:
        """Build without reading any value, from tensors known to be valid.

        :meta private:
        """
        bandwidth = object.__new__(cls)
        bandwidth.factor, bandwidth.is_matrix, bandwidth.per_sample = factor, is_matrix, per_sample
        bandwidth.is_plain = False
        return bandwidth

    @property
    def scale(self) -> Tensor:
        """The length along each feature: the root of the diagonal of ``L Lᵀ``, or one number."""
        return torch.linalg.vector_norm(self.factor, dim=-1) if self.is_matrix else self.factor

    @property
    def scale_tril(self) -> Tensor:
        """The lower triangular matrix ``L``. It is 0-d for a bandwidth of one number."""
        return self.factor if self.is_matrix or self.factor.ndim == 0 else self.factor.diag_embed()

    @property
    def covariance(self) -> Tensor:
        """The matrix ``L Lᵀ``. It is 0-d for a bandwidth of one number."""
        tril = self.scale_tril
        return exact_matmul(tril, tril.mT) if tril.ndim else tril.square()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, if it holds a bandwidth for each problem of a batch."""
        batch = self.factor.shape[: -1 - self.is_matrix] if self.factor.ndim > 1 else ()
        if self.per_sample is None:
            return tuple(batch)
        return broadcast_batches(bandwidth=batch, per_sample=self.per_sample.shape[:-1])

    def to(self, *args: Any, **kwargs: Any) -> Bandwidth:
        """The same bandwidth on another device or in another dtype, as `torch.Tensor.to`."""
        per_sample = None if self.per_sample is None else self.per_sample.to(*args, **kwargs)
        moved = self.unchecked(self.factor.to(*args, **kwargs), self.is_matrix, per_sample)
        moved.columns, moved.index, moved._needs_names = self.columns, self.index, self._needs_names
        return moved

    def of_rows(self, rows: Tensor) -> Bandwidth:
        """The bandwidth for some of the samples, given by indices or a mask.

        :meta private:
        """
        per_sample = None if self.per_sample is None else self.per_sample[..., rows]
        return labelled(self.unchecked(self.factor, self.is_matrix, per_sample), self.columns, None)

    def of_features(self, features: list[int]) -> Bandwidth:
        """The bandwidth of some features, in this order. A matrix keeps their covariance.

        :meta private:
        """
        if not self.is_matrix:
            return self.unchecked(self.factor[..., features], False, self.per_sample)
        # QR, because forming L Lᵀ would square its condition number.
        upper = torch.linalg.qr(self.factor[..., features, :].mT).R
        factor = upper.mT * upper.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]
        return self.unchecked(factor, True, self.per_sample)

    def fitted_to(self, samples: Tensor) -> Bandwidth:
        """With the samples' dtype, device and d features, after checking that it suits them.

        :meta private:
        """
        n, d = samples.shape[-2:]
        factor, per_sample = self.factor, self.per_sample
        shared = factor.ndim == 0 or (
            not self.is_matrix and factor.ndim > 1 and factor.shape[-1] == 1
        )
        if not shared and factor.shape[-1] != d:
            raise ValueError(
                f"bandwidth has shape {tuple(factor.shape)}, but samples has {d} features. Give "
                "one number, one length for each feature, or Bandwidth(per_sample=...) for each "
                "sample."
            )
        if per_sample is not None:
            require_one_per_row(per_sample, n, "per_sample")
            per_sample = converted(per_sample, samples.dtype, samples.device)
        if not factor.is_cpu:  # its own device may lack the samples' dtype
            factor = factor.to(samples.device)
        if factor.dtype != samples.dtype:
            factor = _narrowed(factor, samples.dtype, self.is_matrix)
        if factor.device != samples.device:
            # A number travels as a kernel's argument: a copy would break a CUDA graph.
            factor = factor.to(samples.device) if factor.ndim else factor * samples.new_ones(())
        return self.unchecked(
            factor.expand(*factor.shape[:-1], d) if shared else factor, self.is_matrix, per_sample
        )

    def __repr__(self) -> str:
        def show(tensor: Tensor) -> str:
            if tensor.numel() > 16 or tensor.is_meta:
                return f"<shape {tuple(tensor.shape)}>"
            return (
                f"{tensor.item():.4g}" if tensor.ndim == 0 else f"[{', '.join(map(show, tensor))}]"
            )

        text = f"{'scale_tril' if self.is_matrix else 'scale'}={show(self.factor)}"
        if self.per_sample is not None:
            text += f", per_sample={show(self.per_sample)}"
        if self.columns is not None and len(self.columns) <= 16:
            text += f", columns={list(self.columns)}"
        return f"Bandwidth({text})"


def labelled(bandwidth: Bandwidth, columns: Names | None, index: Any) -> Bandwidth:
    """With the labels of the samples that it is for."""
    if columns is None and index is None:
        return bandwidth
    result = Bandwidth.unchecked(bandwidth.factor, bandwidth.is_matrix, bandwidth.per_sample)
    result.is_placed = bandwidth.is_placed
    result.columns, result.index = columns, None if bandwidth.per_sample is None else index
    return result


def matched(bandwidth: Bandwidth, columns: Names | None, index: Any, kernel: str) -> Bandwidth:
    """With its features and its per-sample factors in the order of samples with these labels."""
    if bandwidth.columns is None and bandwidth.index is None:
        return bandwidth
    if bandwidth._needs_names and not set(bandwidth.columns or ()) & set(columns or ()):
        raise ValueError(
            f"bandwidth names {list(bandwidth.columns or ())}, but samples has no such columns."
        )
    features = column_order(bandwidth.columns, columns, "bandwidth")
    if (rows := row_order(bandwidth.index, index, "the bandwidth's per_sample")) is not None:
        bandwidth = bandwidth.of_rows(torch.from_numpy(rows))
    if features is None:
        return bandwidth
    if bandwidth.is_matrix and (profile := get_kernel(kernel)).flat and profile.separable:
        raise ValueError(
            f"bandwidth is a matrix for the columns {list(bandwidth.columns or ())}, and in "
            "another order no triangular matrix gives the same hypercube; reorder samples."
        )
    return bandwidth.of_features(features)


def _read_factor(value: ArrayLike, bandwidth: Bandwidth) -> Bandwidth:
    """What a bandwidth is multiplied by, in the order of its features."""
    if isinstance(value, Scalable | str | bool) or value is None:
        raise TypeError(
            f"A bandwidth cannot be scaled by a {type(value).__name__}; give a positive number, or "
            "one for each feature."
        )
    try:
        factor = Bandwidth(scale=value)
    except ValueError as error:
        raise ValueError(f"A bandwidth cannot be scaled by this factor: {error}") from None
    own, given = bandwidth.factor.shape[-1:], factor.factor.shape[-1:]
    if own and given not in ((), (1,), own) and (own != (1,) or bandwidth.is_matrix):
        raise ValueError(f"The bandwidth has {own[0]} features, but its factor has {given[0]}.")
    if own and factor._needs_names and bandwidth.columns is None:
        raise ValueError("The factor names features, but the bandwidth has no column names.")
    order = column_order(factor.columns, bandwidth.columns, "The factor")
    if order is not None:
        factor.factor = factor.factor[..., order]
    return factor


def _scaled(
    bandwidth: Bandwidth, value: ArrayLike, operation: Callable[[Tensor, Tensor], Tensor]
) -> Bandwidth:
    factor = _read_factor(value, bandwidth)
    # One number, like a 0-d bandwidth, has no say in the dtype or the device.
    deciding = {"bandwidth": bandwidth} | ({"its factor": factor} if factor.factor.ndim else {})
    dtype, device = bandwidth.factor.dtype, bandwidth.factor.device
    if len(deciding) > 1:
        tensors = {name: x.factor for name, x in deciding.items()}
        forms = {
            n: 1 if x.is_plain else x.factor if x.is_placed else None for n, x in deciding.items()
        }
        dtype, device = common_format(forms, tensors)
    lengths, by = (converted(x.factor, dtype, device) for x in (bandwidth, factor))
    lengths = operation(lengths, by[..., None] if bandwidth.is_matrix else by)
    diagonal = lengths.diagonal(dim1=-2, dim2=-1) if bandwidth.is_matrix else lengths
    require_positive(diagonal, "The scaled bandwidth")
    per_sample = bandwidth.per_sample
    per_sample = None if per_sample is None else converted(per_sample, dtype, device)
    result = Bandwidth.unchecked(lengths, bandwidth.is_matrix, per_sample)
    result.is_plain = all(x.is_plain for x in deciding.values())
    result.is_placed = any(x.is_placed for x in deciding.values())
    named = factor if bandwidth.columns is None else bandwidth
    result.columns, result._needs_names = named.columns, named._needs_names
    result.index = bandwidth.index
    return result


def _narrowed(factor: Tensor, dtype: torch.dtype, is_matrix: bool) -> Tensor:
    factor = factor.to(dtype)
    if readable(factor) and factor.is_cpu:
        lengths = factor.diagonal(dim1=-2, dim2=-1) if is_matrix else factor
        if lengths.ndim or not 0 < lengths.item() < math.inf:
            require_positive(lengths, f"In {dtype}, bandwidth")
    return factor


class HoldsBandwidth(Scalable):
    """A result, such as a fit, that may be passed in place of its bandwidth."""

    bandwidth: Bandwidth


type BandwidthLike = str | Bandwidth | HoldsBandwidth | ArrayLike


def as_bandwidth(value: Bandwidth | ArrayLike) -> Bandwidth:
    if isinstance(value, Bandwidth):
        return value
    if isinstance(value, HoldsBandwidth):
        return value.bandwidth
    is_owner = hasattr(value, "bandwidth") and row_index(value) is None  # not a column of that name
    if value is None or isinstance(value, bool) or is_owner:
        hint = "pass its .bandwidth" if is_owner else "give a length or a rule's name"
        raise TypeError(f"bandwidth cannot be a {type(value).__name__}; {hint}.")
    if (columns := column_names(value, "bandwidth")) is not None and len(value) == 1:
        # A summary, as `frame.std()` gives in Polars.
        return labelled(Bandwidth(scale=as_numpy(value, "bandwidth")[0]), columns, None)
    if isinstance(value, int | float | Mapping):
        return Bandwidth(scale=value)
    if (tensor := as_tensor(value, "bandwidth")).ndim > 1:
        raise ValueError(
            f"bandwidth has shape {tuple(tensor.shape)}, which could mean several things. Say "
            "which: Bandwidth(scale=...), Bandwidth(scale_tril=...), Bandwidth(per_sample=...) "
            "or Bandwidth.from_covariance(...)."
        )
    return Bandwidth(scale=value)


def _is_ordinary_length(value: Any) -> bool:
    """Whether this is a Python number that is a valid bandwidth in every dtype."""
    # A compiler may have made the number symbolic; it then goes the way of a tensor.
    return (
        type(value) in (float, int) and not torch.compiler.is_compiling() and 1e-37 < value < 1e38
    )


def uniform_bandwidth(length: float, samples: Tensor) -> Bandwidth:
    """An ordinary length along each of the samples' features."""
    bandwidth = Bandwidth.unchecked(samples.new_full((samples.shape[-1],), length))
    # As the tensor rounded it: the difference would be multiplied by d.
    bandwidth._length = array("f", (length,))[0] if samples.dtype is torch.float32 else length
    return bandwidth


def known_length(bandwidth: Bandwidth) -> float | None:
    """What every length is, if the host knows it."""
    return bandwidth._length


def handed_out(bandwidth: Bandwidth) -> Bandwidth:
    """For a user to hold. A tensor whose length the host remembers must not change."""
    return bandwidth if bandwidth._length is None else Bandwidth.unchecked(bandwidth.factor.clone())


def log_determinant(bandwidth: Bandwidth) -> Tensor | float:
    """log det L, as (*batch, 1) or a number, for a bandwidth that has all d features."""
    factor = bandwidth.factor
    if bandwidth._length is not None:
        return factor.numel() * math.log(bandwidth._length)
    lengths = factor.diagonal(dim1=-2, dim2=-1) if bandwidth.is_matrix else factor
    return lengths.log().sum(-1, keepdim=True)


def given_bandwidth(value: ArrayLike) -> Bandwidth | float | None:
    """What users pass, checked. An ordinary length stays a number, and a name gives None."""
    if _is_ordinary_length(value):
        return float(value)
    return None if isinstance(value, str) else as_bandwidth(value)
