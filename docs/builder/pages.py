"""A MkDocs hook that runs each page's Python blocks, shows what they print and draw, and typesets its mathematics.

A page has one namespace, and runs in a temporary folder that holds the files of `docs/examples`. An exception stops the
build, and so does any warning but the library's own. To try pages alone: `python docs/builder/pages.py docs/index.md`.
"""

import contextlib
import io
import logging
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from latex2mathml.converter import convert
from matplotlib import pyplot
from mkdocs.structure.files import File

import drm

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
BLOCK = re.compile(r"^```(python|math)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TABLE_ROW, CODE = re.compile(r"^\|.*", re.MULTILINE), re.compile(r"`[^`]*`")

log = logging.getLogger("mkdocs.hooks.pages")


def on_page_markdown(markdown: str, *, page: Any, config: Any, files: Any) -> str:
    def add_figure(png: bytes) -> str:
        uri = f"figures/{page.file.name}-{len(files)}.png"
        files.append(File.generated(config, uri, content=png))
        return uri

    # In a table GitHub needs the bar of `(1 | g)` escaped, and Python-Markdown would show the backslash.
    markdown = TABLE_ROW.sub(lambda row: CODE.sub(lambda code: code[0].replace("\\|", "|"), row[0]), markdown)
    return render(markdown, page.file.src_uri, add_figure)


def render(markdown: str, name: str, add_figure: Callable[[bytes], str]) -> str:
    """The page with its results. `add_figure` stores a picture, and returns its address."""
    namespace = {"__name__": "__main__"}

    def expand(block: re.Match[str]) -> str:
        language, source = block.groups()
        if language == "math":
            return f'<div class="equation">{convert(source, display="block")}</div>'
        above = "\n" * markdown.count("\n", 0, block.start(2))  # so that a traceback gives the line of the page
        printed = _run(compile(above + source, name, "exec"), namespace)
        output = [f"```{{.text .output}}\n{printed}\n```"] if printed else []
        figures = [f"![The figure that this code draws]({add_figure(png)})" for png in _figures()]
        return "\n\n".join([block[0], *output, *figures])

    matplotlib.use("agg")
    wide = pd.option_context("display.width", 120, "display.max_columns", None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), wide:
        shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True)
        return BLOCK.sub(expand, markdown)


def _run(code: Any, namespace: dict[str, Any]) -> str:
    def show(message: Warning, category: type[Warning], filename: str, line: int, *_: Any) -> None:
        if issubclass(category, drm.FitWarning) or filename == code.co_filename:
            print(f"{category.__name__}: {message}")
        else:
            log.warning(f"{code.co_filename}: {category.__name__} at {filename}:{line}: {message}")

    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
        warnings.showwarning = show
        exec(code, namespace)
    return printed.getvalue().strip("\n")


def _figures() -> Iterator[bytes]:
    for figure in map(pyplot.figure, pyplot.get_fignums()):
        figure.savefig(png := io.BytesIO(), format="png", dpi=110, bbox_inches="tight")
        pyplot.close(figure)
        yield png.getvalue()


if __name__ == "__main__":

    def keep(png: bytes) -> str:
        with tempfile.NamedTemporaryFile(suffix=".png", delete=False) as file:
            file.write(png)
        return file.name

    for path in sys.argv[1:]:
        print(render(Path(path).read_text(encoding="utf-8"), path, keep))
