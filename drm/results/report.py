"""Titled tables and remarks, which print in a terminal and render in a notebook."""

from collections.abc import Sequence
from html import escape
from textwrap import fill
from typing import NamedTuple

import numpy as np
import pandas as pd

MAX_ROWS = 60
MAX_COLUMNS = 14
WIDTH = 100


class Section(NamedTuple):
    """A title, then a table, then remarks in plain text. The table's index is shown unless it only counts rows."""

    title: str
    table: pd.DataFrame | None = None
    remarks: Sequence[str] = ()


class Report:
    """Sections, in order. `report["Coefficients"]` is the whole table of the section whose title begins so."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self.sections = list(sections)

    def __getitem__(self, title: str) -> pd.DataFrame:
        tables = {section.title: section.table for section in self.sections if section.table is not None}
        for whole, table in tables.items():
            if whole.startswith(title):
                return table
        raise KeyError(f"No table is called '{title}'. Choose from {list(tables)}.")

    def __repr__(self) -> str:
        return "\n\n".join(map(_text, self.sections))

    def _repr_html_(self) -> str:
        return "<div>" + "".join(map(_html, self.sections)) + "</div>"


def number(value: float) -> str:
    """Four significant digits, or all of a number's whole digits."""
    if np.isnan(value):
        return "NA"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"


def _cells(table: pd.DataFrame) -> tuple[list[list[str]], list[bool], list[str]]:
    """The columns as text under their headings, whether each is numeric, and a remark on what is left out."""
    shown = table.iloc[:MAX_ROWS, :MAX_COLUMNS]
    columns = [(str(name), column.to_numpy()) for name, column in shown.items()]
    if not pd.api.types.is_integer_dtype(shown.index) or shown.index.name:
        index = shown.index
        columns[:0] = [(str(name or ""), index.get_level_values(k).to_numpy()) for k, name in enumerate(index.names)]
    cells = [[name, *map(number if values.dtype.kind == "f" else str, values)] for name, values in columns]
    hidden = [f"{a - b:,} more {what}" for a, b, what in zip(table.shape, shown.shape, ("rows", "columns")) if a > b]
    return cells, [values.dtype.kind in "fiu" for _, values in columns], [f"... and {h}" for h in hidden]


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _text(section: Section) -> str:
    lines, remarks = [], list(section.remarks)
    if section.table is not None:
        cells, numeric, hidden = _cells(section.table)
        cells = [list(map(_printable, column)) for column in cells]
        widths = [max(map(len, column)) for column in cells]
        for row in zip(*cells):
            padded = (cell.rjust(w) if right else cell.ljust(w) for cell, w, right in zip(row, widths, numeric))
            lines.append("  " + "  ".join(padded).rstrip())
        remarks[:0] = hidden
    lines += [fill(_printable(text), WIDTH, initial_indent="  ", subsequent_indent="    ") for text in remarks]
    return "\n".join([_printable(section.title), *lines])


def _html(section: Section) -> str:
    parts, remarks = [f"<p><strong>{escape(section.title)}</strong></p>"], list(section.remarks)
    if section.table is not None:
        cells, numeric, hidden = _cells(section.table)
        sides = ["right" if right else "left" for right in numeric]
        head, *body = (
            "".join(f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>' for cell, side in zip(row, sides))
            for tag, row in zip(["th"] + ["td"] * MAX_ROWS, zip(*cells))
        )
        rows = "".join(f"<tr>{row}</tr>" for row in body)
        parts.append(f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>")
        remarks[:0] = hidden
    if remarks:
        parts.append("<p>" + "<br>".join(map(escape, remarks)) + "</p>")
    return "".join(parts)
