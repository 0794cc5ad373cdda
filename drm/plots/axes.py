"""The axes that every plot draws on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need Matplotlib. Install it with: pip install matplotlib") from error
    return pyplot


def axis(ax: "Axes | None" = None, size: tuple[float, float] = (6.0, 4.0)) -> "Axes":
    """`ax` itself, or the one axis of a new figure that is `size` inches wide and high."""
    return ax if ax is not None else panels(1, size=size)[0]


def panels(count: int, columns: int = 3, size: tuple[float, float] = (4.0, 3.4)) -> "list[Axes]":
    """The axes of a new figure, in rows of at most `columns`; `size` is that of each."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = pyplot().figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, at + 1) for at in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def plain(text: object) -> str:
    """A user's label, which Matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # Okabe and Ito's
GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "linestyle": "--", "zorder": 0.5}


def colours(count: int) -> list[Any]:
    return list(COLOURS[:count] if count <= len(COLOURS) else pyplot().get_cmap("turbo")(np.linspace(0, 1, count)))


def dots(count: int, **style: Any) -> dict[str, Any]:
    """The style of a scatter of so many points, which fade as they crowd."""
    alpha, size = float(np.clip(12 / np.sqrt(count), 0.08, 0.6)), 14 if count < 2000 else 4
    return {"s": size, "alpha": alpha, "linewidths": 0, "rasterized": count > 5000} | style


def given_or_new(axes: "Sequence[Axes] | Axes | None", count: int, **layout: Any) -> "list[Axes]":
    """The caller's axes, if there are enough of them, or else new panels."""
    if axes is None:
        return panels(count, **layout)
    found = np.asarray(axes, object).ravel().tolist()
    if len(found) < count:
        raise ValueError(f"This plot has {count} panels, but was given {len(found)} axes.")
    return found[:count]
