"""The names of the cache's own files. Nothing else in its folder is ever exported, imported or removed."""

import re
from collections.abc import Iterator
from pathlib import Path

from flashgen.cache import files
from flashgen.gpus import Gpu, usual_target

CHECK_DIGITS = 24  # how many digits of a cubin's checksum name its check result
EDITED_NAME = "edited"  # how the name of an edited source's binary starts

_MODEL = r"[a-z0-9-]*-sm\d+-\d+"
_SIZED_CLASS = r"[a-z0-9-]+_[a-z0-9-]+"
_EXECUTOR = r"(?:hardware|emulator)"
_FOLDERS = {"kernels": "kernels", **{part: f"{part}/{_MODEL}" for part in ("checks", "problems", "trials", "winners")}}
_FILES = {
    "kernels": r"\w[\w.-]*-sm_\d+[a-z]?-[0-9a-f]{20}\.(?:cubin|cu|ptx|meta)",
    "checks": rf"[0-9a-f]{{{CHECK_DIGITS}}}\.{_EXECUTOR}",
    "problems": rf"[0-9a-f]{{{CHECK_DIGITS}}}\.json",
    "trials": rf"{_SIZED_CLASS}\.{_EXECUTOR}\.jsonl",
    "winners": rf"{_SIZED_CLASS}\.(?:measured|estimated)\.json",
}
_TEMPORARY = r"\.[0-9a-f]{32}\.tmp"


def part_of(name: str) -> str | None:
    """Returns the top folder of a path within the cache, or None if the path is not one of the cache's own files."""
    part = name.partition("/")[0]
    return part if part in _FILES and _matches(part, _FILES[part], name) else None


def is_for(name: str, gpu: Gpu | None) -> bool:
    """Returns whether one of the cache's files belongs to a GPU model. With no model, all do."""
    if gpu is None:
        return True
    if part_of(name) == "kernels":
        return usual_target(name.split("-")[-2]) == gpu.target
    return name.split("/")[1] == gpu.model


def paths(root: Path, part: str, gpu: Gpu | None = None) -> list[Path]:
    return [root / name for name in _names(root, part, _FILES[part]) if is_for(name, gpu)]


def kernel_names(root: Path, gpu: Gpu | None = None) -> list[str]:
    """Returns the names of the binaries that have at least one file."""
    return list(dict.fromkeys(path.stem for path in paths(root, "kernels", gpu)))


def temporaries(root: Path) -> list[Path]:
    """Returns the files that are being written, and those that a killed writer left."""
    return [root / name for part in _FOLDERS for name in _names(root, part, _TEMPORARY)]


def _matches(part: str, file: str, name: str) -> bool:
    return re.fullmatch(f"{_FOLDERS[part]}/{file}", name, re.ASCII) is not None


def _names(root: Path, part: str, file: str) -> Iterator[str]:
    for path in files.listing(root / part, "*" if part == "kernels" else "*/*"):
        name = path.relative_to(root).as_posix()
        if _matches(part, file, name) and path.is_file():
            yield name
