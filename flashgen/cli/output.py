"""Results go to stdout; progress, notes and warnings to stderr."""

import contextlib
import itertools
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from flashgen.errors import ArgumentError, FlashgenError
from flashgen.problem import Problem

MIN_WIDTH = 40
_KEPT_SPACE = "\0"  # stands for a space at which no line may end


def terminal_width() -> int:
    """Returns COLUMNS, else the terminal's width, else 80."""
    return max(shutil.get_terminal_size().columns, MIN_WIDTH)


def phrases(items: Iterable[str]) -> str:
    """Joins the items with commas, for `wrapped` or `table`, which then break lines only between items."""
    return ", ".join(item.replace(" ", _KEPT_SPACE) for item in items)


def _lines(text: str, width: int, indent: int = 0) -> list[str]:
    whole = re.sub("`[^`]*`", lambda code: phrases([code[0]]), text)  # so that a command can be pasted
    lines = textwrap.wrap(whole, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False)
    return [line.replace(_KEPT_SPACE, " ") for line in lines]


def wrapped(text: str, indent: int = 2) -> str:
    """Breaks a line between words so that it fits the terminal, and indents the lines after the first."""
    return "\n".join(_lines(text, terminal_width(), indent))


def prose(text: str, stream: TextIO, indent: int = 2) -> str:
    """Wraps a sentence for a terminal. In a file or a pipe it stays on one line, where a search finds it."""
    return wrapped(text, indent) if stream.isatty() else text


def say(message: str, indent: int = 2) -> None:
    print(prose(message, sys.stdout, indent), flush=True)


def note(message: str, indent: int = 2) -> None:
    print_to_stderr(prose(message, sys.stderr, indent))


def print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))


def table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], *, fit: bool = False) -> list[str]:
    """Returns each row's text, in aligned columns. No cell is cut. With `fit`, the widest wrap to fit the terminal."""
    cells = [[str(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    columns = list(zip(*cells, strict=True))
    widths = [max(*map(len, column), 1) for column in columns]
    least = [max(map(len, " ".join(column).split(" "))) for column in columns]
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - terminal_width() if fit else 0):
        if loose := [place for place, width in enumerate(widths) if width > least[place]]:
            widths[max(loose, key=widths.__getitem__)] -= 1

    def text(row: list[str]) -> str:
        lines = itertools.zip_longest(*map(_lines, row, widths), fillvalue="")
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    return [text(row) for row in cells]


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], *, fit: bool = False) -> None:
    for row in table(header, rows, fit=fit):
        print(row)


def speed(problem: Problem, time_ms: float, origin: str) -> str:
    """Formats a time and its rate, always with whether it was measured or estimated."""
    counted = " counting skipped tiles" if problem.sparse else ""
    tflops = float(f"{problem.flops / time_ms / 1e9:.3g}")  # so that four digits have no exponent
    return f"{time_ms:.4g} ms, {tflops:g} TFLOP/s{counted} ({origin})"


def write_file(path: Path, data: bytes) -> None:
    with writing(path) as file:
        file.write(data)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file in place, so a link, a pipe or a device works too. An unfinished regular file is removed."""
    try:
        file = path.open("wb")
    except OSError as error:
        raise ArgumentError(f"cannot write {path} ({error.strerror}): name a file in a writable folder") from None
    try:
        with file:
            yield file
    except BaseException as error:
        with contextlib.suppress(OSError):
            if path.is_file() and not path.is_symlink():
                path.unlink()
        if isinstance(error, OSError):
            raise FlashgenError(f"cannot write all of {path} ({error.strerror}): name another place") from None
        raise
