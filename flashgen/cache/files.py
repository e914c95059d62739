"""Reads and writes single files, so that no reader sees a partial one and no I/O error stops a computation."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from flashgen import reading
from flashgen.errors import warn

MAX_FILE_BYTES = 64 * 2**20  # each file is read whole; a large kernel's PTX is a few MiB

_unwritable: set[Path] = set()


def warn_unwritable(root: Path, error: OSError) -> None:
    """Warns, once for each cache, that it cannot be written."""
    if root not in _unwritable:
        _unwritable.add(root)
        warn(
            f"cannot write to the cache {root} ({error.strerror or error}), so this work will be done again next time: "
            "free some space, or name a writable folder with FLASHGEN_CACHE or --cache"
        )


def read(path: Path) -> bytes | None:
    """Returns the contents, or None if the path is missing, unreadable, too large or not a regular file."""
    try:
        return reading.read_bytes(path, MAX_FILE_BYTES) if path.is_file() else None
    except reading.PastLimit as error:
        _warn_past_limit(path, error)
    except OSError:
        pass
    return None


def read_json(path: Path) -> dict[str, Any] | None:
    """Returns the file's JSON object, or None if it is missing or damaged. Exceeding a limit also gives a warning."""
    try:
        fields = reading.parse_json(read(path) or b"")
    except ValueError as error:
        if isinstance(error, reading.PastLimit):
            _warn_past_limit(path, error)
        return None
    return fields if isinstance(fields, dict) else None


def _warn_past_limit(path: Path, error: reading.PastLimit) -> None:
    warn(f"{path} is not used, because it is {error}: remove it")


def listing(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, and renames it atomically to `path` once written. Racing writers leave one whole copy."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def publish(root: Path, path: Path, data: bytes) -> bool:
    """Writes a file of the cache at `root` atomically, and returns whether that succeeded."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        warn_unwritable(root, error)
        return False
    return True
