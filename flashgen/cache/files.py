"""Reading and writing single files so that no reader sees half of one, and no failure stops a computation."""

import contextlib
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from flashgen import reading
from flashgen.errors import FlashgenWarning

MAX_FILE_BYTES = 64 * 2**20  # each file is read whole; a large kernel's PTX is a few MiB

_unwritable: set[Path] = set()


def warn(message: str) -> None:
    warnings.warn(message, FlashgenWarning, stacklevel=3)


def warn_unwritable(root: Path, error: OSError) -> None:
    """Say once for each cache that it cannot be written."""
    if root not in _unwritable:
        _unwritable.add(root)
        warn(
            f"cannot write to the cache {root} ({error.strerror or error}), so this work will be done again next time: "
            "free some space, or name a writable folder with FLASHGEN_CACHE or --cache"
        )


def read(path: Path) -> bytes | None:
    """None for what is missing, unreadable, too large, or a pipe or a device, which might never end."""
    try:
        return reading.read_bytes(path, MAX_FILE_BYTES) if path.is_file() else None
    except reading.PastLimit as error:
        _warn_past_limit(path, error)
    except OSError:
        pass
    return None


def read_json(path: Path) -> dict[str, Any] | None:
    """The object that a file holds, or None if it is missing or damaged. One past a limit is also a warning."""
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
    """A file that takes the path by atomic rename once it is whole. Racing writers leave one whole copy."""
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
    """Write a file of the cache at `root`, and say whether the disk took it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        warn_unwritable(root, error)
        return False
    return True
