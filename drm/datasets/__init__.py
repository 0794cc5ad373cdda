"""Real data to try the library on."""

from pathlib import Path

import pandas as pd


def penguins() -> pd.DataFrame:
    """Sizes of 344 penguins of three species, on three islands, in three years. A few values are missing.

    Kristen Gorman collected them with the Palmer Station Long Term Ecological Research Program, and Horst, Hill and
    Gorman (2020) published them as `palmerpenguins`, under CC0.

    >>> penguins().shape
    (344, 8)
    """
    return pd.read_csv(Path(__file__).with_name("penguins.csv"))
