"""Results go to stdout; progress, notes and warnings to stderr."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from flashgen.errors import ArgumentError, FlashgenError
from flashgen.problem import Problem


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns that are never cut or wrapped, so that a line can be searched for and pasted."""
    lines = [[str(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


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
