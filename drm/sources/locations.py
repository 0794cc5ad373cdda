"""Tables of coordinates, matched to the data by label."""

from typing import Any

import numpy as np
import pandas as pd

from drm.arrays import Floats
from drm.errors import DataError, listing
from drm.sources.matching import as_labels, is_numbered, locate


def read_locations(table: Any) -> pd.DataFrame:
    """Two columns of coordinates with a row per label. A table with a row per observation may repeat a site."""
    if not isinstance(table, pd.DataFrame):
        raise DataError(
            f"Coordinates are matched to the data by label, and a {type(table).__name__} has none. "
            "Give `pd.DataFrame(xy, index=labels)`."
        )
    if table.shape[1] == 3:
        text = table.select_dtypes(exclude="number").columns
        if len(text) or (is_numbered(table.index) and (table.iloc[:, 0] % 1 == 0).all()):
            table = table.set_index([*text, table.columns[0]][0])
    if table.shape[1] != 2:
        raise DataError(
            f"The coordinates have the columns {listing(table)}. Keep two, with the sites as the index, as in "
            '`table.set_index("site")[["east", "north"]]`.'
        )
    xy = table.apply(pd.to_numeric, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    rows = pd.DataFrame({"site": as_labels(table.index), "x": xy[:, 0], "y": xy[:, 1]}).drop_duplicates()
    if len(moved := rows["site"][rows["site"].duplicated()].unique()):
        raise DataError(f"The coordinates put {listing(moved)} in more than one place. Give each site one location.")
    return rows.set_index("site")


def look_up(levels: Any, locations: pd.DataFrame) -> Floats:
    """The coordinates of each level; or, given a table of coordinates, of each of its rows."""
    if isinstance(levels, pd.DataFrame):
        locations = read_locations(levels)
        levels = locations.index
    found = locations.iloc[locate(levels, locations.index, "the coordinates")]
    if len(lost := found.index[~np.isfinite(found).all(axis=1)]):
        raise DataError(f"The coordinates of {listing(lost)} are missing or not numbers. Fill them in.")
    return found.to_numpy()
