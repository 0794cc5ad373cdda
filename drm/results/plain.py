"""A model's inputs as plain data: JSON, beside a list of numeric arrays. Reading them back runs no code."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from drm import families
from drm.errors import DataError
from drm.families import Family
from drm.labels import label
from drm.sources import Mesh, Tree

INLINE = 8  # an array of up to this many numbers stays in the JSON


class Writer:
    """`write` gives a JSON value, or a dictionary with the one key that names its kind."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def write(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case np.bool_() | np.integer() | np.floating():
                return value.item()
            case list() | range():
                return [self.write(item) for item in value]
            case tuple():
                return {"tuple": self.write(list(value))}
            case Mapping():
                return {"mapping": [self.write([key, item]) for key, item in value.items()]}
            case Family():
                return {"family": families.describe(value)}
            case Tree():
                return {"tree": self.write([value.parent, value.length, list(value.labels)])}
            case Mesh():
                return {"mesh": self.write([value.locations, value.centre, value.scale, value.delaunay.points])}
            case pd.DataFrame():
                return self._frame(value)
            case pd.Series():
                return {"series": self.write([value.array, value.index])}
            case pd.RangeIndex():
                return {"range": self.write([value.start, value.stop, value.step, _scalar(value.name)])}
            case pd.Index():
                levels = [value.get_level_values(k).array for k in range(value.nlevels)]
                return {"index": self.write([levels, list(map(_scalar, value.names))])}
            case pd.Categorical():
                return {"categorical": self.write([value.codes, value.categories, bool(value.ordered)])}
        if sparse.issparse(value):
            entries = value.tocoo()
            return {"sparse": self.write([entries.data, entries.row, entries.col, *map(int, entries.shape)])}
        if hasattr(value, "__array__"):
            return self._array(np.asarray(value))
        if callable(value):  # a family's constructor
            return self.write(families.resolve(value))
        raise TypeError(f"A {type(value).__name__} cannot be saved as plain data. Give it as a table, array or list.")

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.kind not in "fiubmM":
            return {"labels": [list(map(_scalar, array.ravel().tolist())), list(array.shape)]}
        numbers = array.ravel().astype(float if array.dtype.kind == "f" else np.int64)
        if array.size > INLINE:
            self.arrays.append(numbers)
        stored = len(self.arrays) - 1 if array.size > INLINE else numbers.tolist()
        return {"array": [stored, str(array.dtype), list(array.shape)]}

    def _frame(self, frame: pd.DataFrame) -> dict[str, Any]:
        labels, kinds = [frame.index, frame.columns], set(frame.dtypes)
        if kinds and all(isinstance(kind, pd.SparseDtype) and kind.fill_value == 0 for kind in kinds):
            return {"matrix": self.write([frame.sparse.to_coo(), *labels])}
        if kinds == {np.dtype(float)}:
            return {"matrix": self.write([frame.to_numpy(), *labels])}
        marks = {key: value for key, value in frame.attrs.items() if str(key).startswith("drm.")}
        return {"frame": self.write([[column.array for _, column in frame.items()], *labels, marks])}


def _scalar(value: Any) -> Any:
    """Anything but a number, truth value or text is matched by its label, and so is saved as that."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    return value if isinstance(value, bool | int | float | str) else label(value)


class Reader:
    """The inverse of `Writer`. `family` supplies any family of the user's own."""

    def __init__(self, arrays: Mapping[int, np.ndarray], family: object = None) -> None:
        self.arrays, self.family = arrays, family

    def read(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.read(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "family":
            return families.restore(content, self.family)
        match kind, self.read(content):
            case "tuple", items:
                return tuple(items)
            case "mapping", pairs:
                return dict(pairs)
            case "array", [stored, dtype, shape]:
                numbers = self.arrays[stored] if isinstance(stored, int) else np.array(stored)
                return (numbers if dtype.startswith("float") else numbers.astype(np.int64)).astype(dtype).reshape(shape)
            case "labels", [labels, shape]:
                return np.array(labels, object).reshape(shape)
            case "tree", [parent, length, labels]:
                return Tree(parent, length, tuple(labels))
            case "mesh", [locations, centre, scale, points]:
                from scipy.spatial import Delaunay

                return Mesh(locations, centre, scale, Delaunay(points))
            case "series", [values, index]:
                return pd.Series(values, index)
            case "range", [start, stop, step, name]:
                return pd.RangeIndex(start, stop, step, name=name)
            case "index", [[values], [name]]:
                return pd.Index(values, name=name)
            case "index", [levels, names]:
                return pd.MultiIndex.from_arrays(levels, names=names)
            case "categorical", [codes, categories, ordered]:
                return pd.Categorical.from_codes(codes, categories, ordered)
            case "sparse", [entries, rows, columns, *shape]:
                return sparse.csr_array((entries, (rows, columns)), shape=tuple(shape))
            case "matrix", [matrix, index, columns] if sparse.issparse(matrix):
                dense = (matrix[:, [k]].toarray().ravel() for k in range(matrix.shape[1]))
                frame = pd.DataFrame({k: pd.arrays.SparseArray(x, fill_value=0.0) for k, x in enumerate(dense)})
                return frame.set_axis(index).set_axis(columns, axis=1)
            case "matrix", [matrix, index, columns]:
                return pd.DataFrame(matrix, index, columns)
            case "frame", [values, index, columns, marks]:
                frame = (
                    pd.DataFrame(dict(enumerate(values)), range(len(index))).set_axis(index).set_axis(columns, axis=1)
                )
                frame.attrs = marks
                return frame
        raise DataError(f"it holds an object of the unknown kind '{kind}'")
