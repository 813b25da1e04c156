"""Give draws as a frame like the one that an estimator was fitted to."""

import importlib
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals.stable.v2 as nw

from torchparzen._codings import Coding, Codings
from torchparzen._frames import as_frame
from torchparzen._inputs import ArrayLike
from torchparzen._matching import Names


class FrameKind(NamedTuple):
    """What it takes to make a frame like another. A pickle of it needs no frame library."""

    library: str
    declared: dict[Any, tuple[list[Any], bool]]  # a dtype's categories, and if they are ordered

    @classmethod
    def of(cls, X: ArrayLike, codings: Codings, columns: Names | None) -> FrameKind | None:
        frame: Any = as_frame(X, "X")
        if frame is None:
            return None
        declared = {}
        for name, coding in zip(columns or frame.columns, codings, strict=True):
            if coding and coding.is_declared and frame.schema[name] in (nw.Enum, nw.Categorical):
                declared[name] = (list(coding.labels), coding.is_ordered)
        library = frame.implementation
        return cls("pandas" if library.is_pandas_like() else library.value, declared)

    def holding(self, columns: dict[Any, np.ndarray]) -> Any:
        library = importlib.import_module(self.library)
        plain = {k: x.tolist() if x.dtype == object else x for k, x in columns.items()}
        for key, (labels, is_ordered) in self.declared.items():
            if self.library == "polars":
                plain[key] = library.Series(plain[key], dtype=library.Enum(labels))
            elif self.library == "pyarrow":
                places = library.array(Coding(tuple(labels), True).encode(plain[key]), "int32")
                plain[key] = library.DictionaryArray.from_arrays(places, labels, ordered=is_ordered)
            else:
                plain[key] = library.Categorical(plain[key], labels, is_ordered)
        return library.table(plain) if self.library == "pyarrow" else library.DataFrame(plain)
