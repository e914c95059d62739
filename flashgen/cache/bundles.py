"""Exports and imports a bundle: a zip file of a cache's files and a manifest of their checksums."""

import collections
import contextlib
import json
import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from flashgen import resources
from flashgen.cache import binaries, files, layout, winners
from flashgen.cache.files import MAX_FILE_BYTES
from flashgen.cache.merging import MergeCounts, merge
from flashgen.errors import ArgumentError, CacheError, warn
from flashgen.gpus import GIB, MIB, Gpu, usual_target
from flashgen.reading import PastLimit, parse_json
from flashgen.scalars import shown
from flashgen.version import __version__

FORMAT = 2  # a bundle with no problems says 1, so that the first release can import it
MANIFEST = "flashgen-bundle.json"
MAX_BYTES = 2 * GIB
MAX_FILES = 200_000

# zipfile raises these for a truncated or corrupt file.
_UNREADABLE = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError

# File managers leave these in a folder that they have shown or zipped.
_OS_METADATA = re.compile(r"(?:^|/)(?:__MACOSX/.*|\._[^/]*|\.DS_Store|Thumbs\.db|desktop\.ini)$")


class _BundleRejected(Exception):
    """The bundle cannot be imported, for the reason in the message."""


def export_bundle(
    root: Path, path: Path, gpu: Gpu | None = None, needed: Collection[tuple[str, str]] = ()
) -> dict[str, int]:
    """Writes the cache's files, or one GPU model's, and returns their counts by part. A failure leaves `path` alone.

    Args:
        needed: the source and target of each kernel that the cache's problems use, in case it is a shipped one.
    """
    sums: dict[str, str] = {}
    try:
        if path.exists() and not (path.is_file() and _is_replaceable(path)):
            what = "exists and is not a bundle" if path.is_file() else "is not a file"
            raise ArgumentError(f"{path} {what}: name a new zip file to write, such as kernels.zip")
        with files.replacing(path.resolve()) as file, zipfile.ZipFile(file, "w") as archive:
            for name, data in _contents(root, gpu, needed):
                sums[name] = binaries.checksum(data)
                _add(archive, name, data)
            if not sums:
                which = f" for {gpu.name}" if gpu else ""
                raise CacheError(
                    f"{root} holds nothing to export{which}: run `flashgen tune` or `flashgen cache build`"
                )
            is_new = any(name.startswith("problems/") for name in sums)
            manifest = {"format": FORMAT if is_new else 1, "flashgen": __version__, "sha256": sums}
            _add(archive, MANIFEST, json.dumps(manifest, indent=1).encode())
    except OSError as error:
        raise CacheError(f"cannot write {path} ({error.strerror}): name a file in a writable folder") from None
    return collections.Counter(name.partition("/")[0] for name in sums if not name.endswith((".cu", ".ptx", ".meta")))


def _is_replaceable(path: Path) -> bool:
    """Returns whether the file is an earlier bundle, a truncated one, or empty."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(MANIFEST) for name in archive.namelist())
    except _UNREADABLE:
        with path.open("rb") as file:
            return file.read(2) in (b"", b"PK")


def _add(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    entry = zipfile.ZipInfo(name)  # with no date, so that the same cache gives the same bytes
    entry.external_attr = (stat.S_IFREG | 0o644) << 16
    archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _contents(root: Path, gpu: Gpu | None, needed: Collection[tuple[str, str]]) -> Iterator[tuple[str, bytes]]:
    # The records are read before the kernels, so each record's cubin exists even while a search is running.
    records = [winner for path in layout.paths(root, "winners", gpu) if (winner := winners.load(path))]
    for winner in {winners.record_path(root, winner): winner for winner in records}.values():
        yield winners.record_path(Path(), winner).as_posix(), winners.encode(winner)

    # Shipped kernels are not in the cache folder, but are included because another installation may lack them.
    cubins, targets = {winner.cubin_sha256 for winner in records}, {winner.gpu.target for winner in records}
    wanted = {(binaries.checksum(source.encode()), target) for source, target in needed}
    places = {
        name: resources.TUNED
        for name, meta in binaries.metas(resources.TUNED)
        if (meta["sha256"].get("cu"), meta["target"]) in wanted
        or meta["sha256"].get("cubin") in cubins
        or (usual_target(meta["target"]) in targets and meta["config"] is None)
    }
    for name, place in (places | dict.fromkeys(layout.kernel_names(root, gpu), root)).items():
        if binaries.verified_meta(parts := binaries.read(place, name)):
            yield from ((f"kernels/{name}.{suffix}", data) for suffix, data in parts.items())
        else:
            warn(f"the kernel {place / 'kernels' / name} is damaged and is left out: run `flashgen cache build`")

    for path in (path for part in ("checks", "trials", "problems") for path in layout.paths(root, part, gpu)):
        if (data := files.read(path)) is None:
            warn(f"{path} cannot be read and is left out: check its permissions and its size")
        else:
            yield path.relative_to(root).as_posix(), data


def import_bundle(
    root: Path, path: Path, gpu: Gpu | None = None, *, max_bytes: int = MAX_BYTES, replace: bool = False
) -> MergeCounts:
    """Merges a bundle into the cache, after unpacking and checking all of it in a temporary folder."""
    try:
        if not (path.is_file() or path.is_dir()) and path.exists():
            raise ArgumentError(f"{path} is a pipe or a device, and a zip file is read from its end: save it first")
        file = path.open("rb")
    except OSError as error:
        remedy = "zip the folder" if files.read(path / MANIFEST) else "name a file from `flashgen cache export`"
        raise ArgumentError(f"cannot read {path} ({error.strerror}): {remedy}") from None
    with file, _temporary_folder() as folder:
        try:
            with zipfile.ZipFile(file) as archive:
                _unpack(archive, folder, max_bytes)
            _require_intact(folder)
        except _BundleRejected as refusal:
            raise CacheError(f"nothing was imported, because {path} {refusal}") from None
        except (*_UNREADABLE, OSError) as error:
            remedy = "export it again" if isinstance(error, _UNREADABLE) else "check it, and the space in TMPDIR"
            raise CacheError(f"nothing was imported, because {path} cannot be unpacked ({error}): {remedy}") from None
        return merge(folder, root, gpu, replace=replace)


@contextlib.contextmanager
def _temporary_folder() -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix="flashgen-bundle-")
    try:
        yield Path(folder)
        shutil.rmtree(folder, ignore_errors=True)
    except BaseException:  # this also covers an interrupt during the removal above, which is slow for a large bundle
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _damaged(how: str) -> _BundleRejected:
    return _BundleRejected(f"is damaged ({how}): export it again")


def _unpack(archive: zipfile.ZipFile, folder: Path, max_bytes: int) -> None:
    entries = _without_top_folder(_entries(archive))
    if MANIFEST not in entries:
        inner = [name for name in entries if name.endswith(".zip")]
        remedy = f"unzip it, and import {shown(inner[0])}" if inner else "make a bundle with `flashgen cache export`"
        raise _BundleRejected(f"has no {MANIFEST}: {remedy}")
    left = max_bytes

    def read(name: str) -> bytes:
        nonlocal left
        with archive.open(entries[name]) as member:  # the sizes that an archive declares are not trusted
            data = member.read(min(left, MAX_FILE_BYTES) + 1)
        left -= len(data)
        if left < 0:
            raise _BundleRejected(f"unpacks to more than {max_bytes / MIB:g} MiB: if you expect that, raise --max-mib")
        if len(data) > MAX_FILE_BYTES:
            raise _damaged(f"{name} is larger than any file of a cache, whose limit is {MAX_FILE_BYTES / MIB:g} MiB")
        return data

    sums = _checksums(read(MANIFEST))
    for name in entries.keys() - {MANIFEST}:
        if layout.part_of(name) is None:
            raise _BundleRejected(
                f"holds {shown(name)}, which is no file of a cache: make a bundle with `flashgen cache export`"
            )
    if unmatched := (entries.keys() - {MANIFEST}) ^ sums.keys():
        raise _damaged(f"its files and its manifest differ in {shown(min(unmatched))}")
    for name, expected in sums.items():
        data = read(name)
        if binaries.checksum(data) != expected:
            raise _damaged(f"{name} fails its checksum")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _without_top_folder(entries: dict[str, zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    """Strips the folder that encloses all files of a bundle that was unpacked and zipped again."""
    top = next((name.removesuffix(MANIFEST) for name in entries if name.endswith(f"/{MANIFEST}")), "")
    if all(name.startswith(top) for name in entries):
        return {name.removeprefix(top): entry for name, entry in entries.items()}
    return entries


def _entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Returns the regular files, without the folders and the metadata files that other zip programs add."""
    if len(archive.infolist()) > MAX_FILES:
        raise _BundleRejected(f"holds more than {MAX_FILES} files: export one GPU model at a time, with --device")
    entries, seen = {}, set()
    for entry in archive.infolist():
        # `filename` is cut at a NUL. PowerShell writes backslashes, and bsdtar starts with ./
        name = entry.orig_filename.replace("\\", "/")
        if name == "./":
            continue
        name = name.removeprefix("./")
        steps = name.removesuffix("/").split("/")
        if {"", ".", ".."} & set(steps) or {":", "\0"} & set(name):
            raise _BundleRejected(f"has the path {shown(name)}, which leads outside the cache: do not trust it")
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise _BundleRejected(f"holds {shown(name)} as a link or a device, and not as a file: do not trust it")
        if name.lower() in seen:
            raise _BundleRejected(f"holds {shown(name)} twice: do not trust it")
        # The decoders of the other compression methods cannot limit the size of their output.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
            raise _BundleRejected(
                f"holds {shown(name)} encrypted, or compressed by a method other than deflate: export it again"
            )
        seen.add(name.lower())
        if not (name.endswith("/") or _OS_METADATA.search(name)):
            entries[name] = entry
    return entries


def _checksums(text: bytes) -> dict[str, Any]:
    try:
        manifest = parse_json(text, MAX_FILE_BYTES)
        if manifest["format"] > FORMAT:
            raise _BundleRejected("is from a newer flashgen: upgrade flashgen to import it")
        return dict(manifest["sha256"].items())
    except PastLimit as error:
        raise _damaged(f"{MANIFEST} is {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise _damaged(f"{MANIFEST} cannot be read") from None


def _require_intact(folder: Path) -> None:
    for name in layout.kernel_names(folder):
        if not binaries.verified_meta(binaries.read(folder, name)):
            raise _damaged(f"the kernel {name} lacks a file, or fails its checksums")
    for path in layout.paths(folder, "winners"):
        try:
            winner = winners.parse(path.read_bytes())
        except winners.NewerFormat:
            continue
        # Under the wrong file name, an estimate could replace a measurement.
        if winner is None or winners.record_path(folder, winner) != path:
            raise _damaged(f"{path.relative_to(folder).as_posix()} is not the record that its name says")
