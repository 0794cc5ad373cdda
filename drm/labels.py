"""The one rule that turns a value into a label, so that data, trees and matrices match however they are stored."""

import datetime
import re
import unicodedata

import numpy as np

_WHOLE = re.compile(r"(-?\d+)\.0")
_UNSEEN = str.maketrans("\xa0\u202f", "  ", "\0\u200b\ufeff")  # what exports and web pages leave in text


def label(value: object) -> str:
    """The label of a level: 2, 2.0, "2", "2.0" and " 2 " are all "2", and True is "TRUE".

    Other text keeps its spelling, since "007" and "7", or plots "1.1" and "1.10", may be different things.
    """
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", str(value)).translate(_UNSEEN).strip()
        whole = _WHOLE.fullmatch(text)
        return whole[1] if whole else text
    if isinstance(value, bool | np.bool_):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float | np.floating):
        return _number(float(value))
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return label(str(value))


def _number(value: float) -> str:
    """Fifteen digits, as in R, so that 0.1 + 0.2 is 0.3; and 0.1 is still 0.1 after being stored as float32."""
    if value.is_integer():
        return str(int(value))
    if len(repr(value)) > 15 and abs(value) < 2**24 and float(single := np.float32(value)) == value:
        value = float(str(single))
    return f"{value:.15g}"
