"""Stores compiled kernels as NAME.cubin, NAME.cu and NAME.ptx, with their checksums in NAME.meta."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flashgen.cache import files
from flashgen.compiler import Binary
from flashgen.errors import warn
from flashgen.reading import parse_json

SUFFIXES = "cubin", "cu", "ptx", "meta"  # in the order in which they are written


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def store(root: Path, name: str, binary: Binary, target: str, config: Mapping[str, object] | None) -> None:
    """Writes a binary's files. The .meta is written last, so a reader that finds it finds the rest."""
    parts = {"cubin": binary.cubin, "cu": binary.source.encode(), "ptx": binary.ptx.encode()}
    meta = {
        "key": binary.key,
        "target": target,
        "config": config,
        "log": binary.log,
        "sha256": {suffix: checksum(data) for suffix, data in parts.items()},
    }
    for suffix, data in {**parts, "meta": json.dumps(meta, indent=1).encode()}.items():
        if not files.publish(root, root / "kernels" / f"{name}.{suffix}", data):
            return


def read(root: Path, name: str) -> dict[str, bytes]:
    """Returns a binary's readable files by suffix. The .meta is read first, because it is written last."""
    found = {suffix: files.read(root / "kernels" / f"{name}.{suffix}") for suffix in reversed(SUFFIXES)}
    return {suffix: data for suffix in SUFFIXES if (data := found[suffix]) is not None}


def verified_meta(parts: Mapping[str, bytes]) -> dict[str, Any] | None:
    """Returns the parsed .meta if all of a binary's files are present and match its checksums."""
    meta = _parse(parts["meta"]) if len(parts) == len(SUFFIXES) else None
    sums = {suffix: checksum(data) for suffix, data in parts.items() if suffix != "meta"}
    return meta if meta and meta["sha256"] == sums else None


def load(root: Path, name: str) -> Binary | None:
    """Returns the binary, or None if a file is missing. A checksum mismatch also returns None, with a warning."""
    parts = read(root, name)
    if len(parts) < len(SUFFIXES):
        return None
    meta = verified_meta(parts)
    if meta is None:
        path = root / "kernels" / f"{name}.cubin"
        warn(f"the cached kernel {path} is damaged and is not used; it is rebuilt when needed")
        return None
    return Binary(meta["key"], parts["cu"].decode(), parts["ptx"].decode(), parts["cubin"], meta["log"])


def metas(root: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in files.listing(root / "kernels", "*.meta"):
        if meta := _parse(files.read(path) or b""):
            yield path.stem, meta


def _parse(text: bytes) -> dict[str, Any] | None:
    types: dict[str, Any] = {"key": str, "target": str, "config": dict | None, "log": str, "sha256": dict}
    try:
        meta = parse_json(text)
        return meta if all(isinstance(meta[field], kind) for field, kind in types.items()) else None
    except (ValueError, TypeError, KeyError):
        return None
