"""Writing an output over an existing file without losing what a user wrote there."""

import contextlib
import filecmp
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from flashgen.cache import Cache, files
from flashgen.cli.edits import is_unedited
from flashgen.cli.output import note, write_file, writing
from flashgen.errors import FlashgenError

RECENT_OUTPUTS = "outputs.sha256"
MAX_RECENT = 1000


def back_up(path: Path, is_own: Callable[[Path], bool]) -> None:
    """Copies a text file to FILE.N.bak, unless flashgen wrote it and nobody has edited it."""
    if not (os.access(path, os.W_OK) and path.is_file()):
        return
    real = path.resolve() if path.is_symlink() else path
    try:
        if _is_text(real) and not is_own(real):
            note(f"{path} had text of its own, which is now in {_write_backup(real)}.")
    except (OSError, FlashgenError) as error:
        raise FlashgenError(f"{path} is left as it is, because it could not be backed up: {error}") from None


class Output:
    """An output file that cannot hold its own checksum. The cache lists the checksums of recent outputs, so that
    overwriting an unedited one makes no backup."""

    def __init__(self, path: Path, cache: Cache) -> None:
        self._path, self._list, self._written = path, cache.path / RECENT_OUTPUTS, False

    def write(self, data: bytes) -> None:
        digest = hashlib.sha256(data).hexdigest().encode()
        recent = [*(known for known in (files.read(self._list) or b"").split() if known != digest), digest]
        if not self._written:
            back_up(self._path, lambda path: _checksum(path) in recent or is_unedited(path))
        write_file(self._path, data)
        self._written = True
        with contextlib.suppress(OSError):  # an output that is forgotten costs only a needless backup
            self._list.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(self._list) as file:
                file.write(b"\n".join(recent[-MAX_RECENT:]) + b"\n")


def _is_text(path: Path) -> bool:
    """Anything may be a user's text, in some encoding, but for an empty file, a cubin and a PNG."""
    with path.open("rb") as file:
        return file.read(4) not in (b"", b"\x7fELF", b"\x89PNG")


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _write_backup(path: Path) -> Path:
    """Copies the file to the first free backup name and returns that, unless an earlier backup has the same bytes."""
    for number in itertools.count(1):
        backup = path.with_name(f"{path.name}.{number}.bak")
        if not os.path.lexists(backup):
            break
        if backup.is_file() and filecmp.cmp(path, backup, shallow=False):
            return backup
    with path.open("rb") as original, writing(backup) as copy:
        with contextlib.suppress(OSError):  # some file systems have no modes
            shutil.copymode(path, backup)
        shutil.copyfileobj(original, copy)
    return backup
