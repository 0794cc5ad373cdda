"""From the frames and dtypes that people have to two kinds of column: float64 numbers and factors."""

from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from drm.arrays import Bools, Floats
from drm.errors import DataError
from drm.formula.factors import Factor, labelled
from drm.labels import label

type Column = Floats | Factor

_EXACT = 2**53  # above this, float64 would merge whole numbers such as tag identifiers


def snapshot(data: Any) -> pd.DataFrame:
    """A private pandas copy of a pandas, Polars or Arrow table, or of a mapping from names to columns."""
    if isinstance(data, pd.DataFrame):
        return data.copy()
    if hasattr(data, "column_names") and hasattr(data, "to_pandas"):
        return data.to_pandas(integer_object_nulls=True).copy()
    if hasattr(data, "get_columns"):
        data = {series.name: series for series in data.get_columns()}
    if not isinstance(data, Mapping):
        raise DataError(
            f"The data must be a pandas, Polars or Arrow table or a dict of columns, not a {type(data).__name__}. "
            "Read a file with pandas.read_csv(), and collect a lazy frame first."
        )
    try:
        return pd.DataFrame({name: _for_pandas(values) for name, values in data.items()}, copy=True)
    except (ValueError, TypeError) as error:
        raise DataError(f"The data must be columns of one dimension and equal length: {error}.") from None


def _for_pandas(values: Any) -> Any:
    library = type(values).__module__.partition(".")[0]
    if library == "pyarrow":
        return values.to_pandas(integer_object_nulls=True).array
    if library != "polars":  # whose own conversion needs PyArrow
        return values
    if type(values.dtype).__name__ == "Enum":
        return pd.Categorical(values.to_list(), values.dtype.categories.to_list())
    if values.dtype.is_integer() and values.null_count():
        return np.array(values.to_list(), dtype=object)
    return values.to_numpy()


def clean(series: pd.Series, name: str) -> Column:
    """Numbers as float64 and anything else as a factor, in memory of their own."""
    dtype = series.dtype
    if isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "ordered"):
        return clean(series.array.__arrow_array__().to_pandas(), name)
    if isinstance(dtype, pd.CategoricalDtype):
        labels = [label(value) for value in dtype.categories.tolist()]
        return labelled(series.array.codes, labels, declared=True, ordered=bool(dtype.ordered)).take(slice(None))
    if dtype.kind == "c":
        raise DataError(f"'{name}' holds complex numbers. Use their real part or their modulus.")
    if dtype.kind in "fiu":
        plain = isinstance(dtype, np.dtype)
        numbers = series.values.astype(np.float64) if plain else series.to_numpy(np.float64, True, np.nan)
        if dtype.kind == "f" or not (np.abs(numbers) >= _EXACT).any():
            return numbers
    try:
        codes, distinct = series.array.factorize()
    except (TypeError, NotImplementedError):
        raise DataError(f"'{name}' holds lists or other collections. Give each row one number or label.") from None
    values = distinct.tolist()
    filled = [value for value in values if not isinstance(value, str) or value.strip()]
    if all(map(_is_number, filled)):
        return np.array([*(np.nan if isinstance(value, str) else float(value) for value in values), np.nan])[codes]
    return labelled(codes, [label(value) for value in values], declared=False)


def _is_number(value: Any) -> bool:
    if isinstance(value, str | bool | np.timedelta64):
        return False
    return isinstance(value, float) or (isinstance(value, Real | Decimal) and -_EXACT < value < _EXACT)  # type: ignore[operator]


def missing(column: Column) -> Bools:
    """Which rows have no value."""
    if isinstance(column, Factor):
        return column.codes < 0
    return np.isnan(column) if column.ndim == 1 else np.isnan(column).any(axis=1)
