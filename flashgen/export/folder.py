"""Writes an export without overwriting edits. NAME.flashgen.json lists the checksum of each file as written."""

import contextlib
import errno
import json
import uuid
from collections.abc import Collection, Mapping
from os.path import lexists
from pathlib import Path
from typing import Any

from flashgen.cache.binaries import checksum
from flashgen.errors import ArgumentError, FlashgenError
from flashgen.problem import Problem
from flashgen.reading import parse_json, read_bytes

_SUFFIX = ".flashgen.json"
_SHARED = "CMakeLists.txt"  # by every export in the folder


class Folder:
    """The folder of one export. If the user's edited `source` is one of its files, neither this export nor a later one
    overwrites it."""

    def __init__(self, path: Path, name: str, force: bool = False, source: Path | None = None) -> None:
        self._path, self._manifest, self._force, self._source = path, name + _SUFFIX, force, source

    def check(self, files: Mapping[str, bytes]) -> None:
        """Raises unless each file is absent, is what would be written, or is as the last export left it."""
        nearest = next(folder for folder in (self._path, *self._path.parents) if folder.exists())
        if not nearest.is_dir():
            raise ArgumentError(f"{nearest} is not a folder: give -o a folder, which need not exist yet")
        if folders := [name for name in (*files, self._manifest) if (self._path / name).is_dir()]:
            raise ArgumentError(f"{self._path / folders[0]} is a folder: move it, or use another --name or -o")
        manifest = self._path / self._manifest
        written = _checksums(manifest)
        foreign = [self._manifest] if written is None and lexists(manifest) else []
        edited: list[str] = []
        for name, data in files.items():
            path = self._path / name
            if not lexists(path) or self._is_source(name) or _holds(path, {checksum(data), *self._known(name)}):
                continue
            (edited if name in (written or {}) else foreign).append(name)
        if (edited or foreign) and not self._force:
            causes = {"changed since the last export": edited, "not written by an export of this name": foreign}
            listed = "; ".join(f"{', '.join(names)} ({cause})" for cause, names in causes.items() if names)
            raise ArgumentError(f"exporting to {self._path} would overwrite {listed}: use another -o, or pass --force")

    def write(self, files: Mapping[str, bytes], about: Mapping[str, Any]) -> list[Path]:
        """Writes the files. None is replaced until all have been written."""
        self.check(files)
        checksums = {name: None if self._is_source(name) else checksum(data) for name, data in files.items()}
        manifest = json.dumps({**about, "sha256": checksums}, indent=1) + "\n"
        every = {**files, self._manifest: manifest.encode()}
        changed = [name for name, data in every.items() if not _holds(self._path / name, {checksum(data)})]
        drafts = {name: self._path / f".{uuid.uuid4().hex}.tmp" for name in changed if not self._is_source(name)}
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            for name, draft in drafts.items():
                draft.write_bytes(every[name])
            for name, draft in drafts.items():
                draft.replace(self._path / name)
        except OSError as error:
            kind = FlashgenError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else ArgumentError
            raise kind(f"cannot write to {self._path} ({error.strerror}): name a writable folder") from None
        finally:
            for draft in drafts.values():
                with contextlib.suppress(OSError):
                    draft.unlink()
        return [self._path / name for name in every]

    def _is_source(self, name: str) -> bool:
        path = self._path / name
        return self._source is not None and path.suffix == ".cu" and self._source.resolve() == path.resolve()

    def _known(self, name: str) -> list[object]:
        manifests = self._path.glob(f"*{_SUFFIX}") if name == _SHARED else [self._path / self._manifest]
        return [str((_checksums(manifest) or {}).get(name)) for manifest in manifests]


def exported_for(source: Path) -> tuple[Problem, dict[str, object]] | None:
    """Returns the problem and the config of the export that a .cu file is part of."""
    try:
        about = parse_json(read_bytes(source.with_suffix(_SUFFIX)))
        return Problem(**about["problem"]), dict(about["config"])
    except (OSError, ValueError, TypeError, KeyError, ArgumentError):
        return None


def _holds(path: Path, checksums: Collection[object]) -> bool:
    try:
        return checksum(path.read_bytes()) in checksums
    except OSError:
        return False


def _checksums(manifest: Path) -> dict[str, object] | None:
    try:
        return dict(parse_json(read_bytes(manifest))["sha256"])
    except (OSError, ValueError, TypeError, KeyError):
        return None
