"""The axes that every plot draws on."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need Matplotlib. Install it with: pip install 'drm-gllvm[plot]'") from error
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
