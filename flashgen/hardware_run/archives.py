"""Reads an archive from `.ci/gpu`. Nothing is unpacked to disk, and no name in it becomes a path."""

import csv
import gzip
import io
import math
import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flashgen import reading
from flashgen.bench import FLASHGEN, Report
from flashgen.bench.results import report_from_json
from flashgen.cache import Winner, winners
from flashgen.errors import ArgumentError, FlashgenError
from flashgen.gpus import MIB, Gpu
from flashgen.hardware_run.layout import CACHE, FAMILIES, FOLDER, MACHINES, REPORTS, SUMMARY
from flashgen.hardware_run.probe import LEAST_MULTIPLY_ADDS_PER_SECOND
from flashgen.hardware_run.table import COLUMNS
from flashgen.problem import Problem

MAX_BYTES = 256 * MIB  # the unpacked size; a full run leaves a few MiB

_UNREADABLE = gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, csv.Error, FlashgenError


class TimingTable(NamedTuple):
    gpu: Gpu
    name: str
    rows: int
    csv: bytes
    json: bytes


@dataclass(frozen=True)
class Archive:
    time: str  # when its last command ran
    left_out: set[str]  # the families that failed, or were skipped by hand
    reports: list[tuple[Gpu, Report]]
    winners: list[Winner]
    tables: list[TimingTable]


class _ArchiveRejected(Exception):
    """The archive cannot be used, for the reason in the message."""


def read_archive(path: Path) -> Archive:
    try:
        members = _members(path)
        try:
            return _parse(members)
        except _MALFORMED as error:
            raise _ArchiveRejected(f"is damaged, or from another version of .ci/gpu ({repr(error)[:100]})") from None
    except _ArchiveRejected as refusal:
        raise ArgumentError(f"nothing was written, because {path} {refusal}") from None


def _members(path: Path) -> dict[str, bytes]:
    """Returns the regular files' contents, by their names within the archive's folder."""
    try:
        with gzip.open(path) as packed:
            data = packed.read(MAX_BYTES + 1)  # this reads to the end, which verifies the checksum
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            if len(data) > MAX_BYTES or sum(member.size for member in tar) > MAX_BYTES:
                raise _ArchiveRejected(f"unpacks to more than the limit of {MAX_BYTES // MIB} MiB")
            return {
                name[1]: file.read()
                for member in tar
                if (name := re.fullmatch(rf"(?:\./)?{FOLDER}/(.+)", member.name))
                and member.isfile()
                and (file := tar.extractfile(member))
            }
    except _UNREADABLE as error:
        fault = f"is no whole .tar.gz file ({error})"
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    raise _ArchiveRejected(f"{fault}: name the {FOLDER}.tar.gz that .ci/gpu left")


def _parse(members: dict[str, bytes]) -> Archive:
    if SUMMARY not in members:
        raise _ArchiveRejected(f"is not from .ci/gpu: it has no {FOLDER}/{SUMMARY}")
    stages, machines = (
        [reading.parse_json(line) for line in members.get(name, b"").splitlines()] for name in (SUMMARY, MACHINES)
    )
    if any(line["tiny"] for line in [*stages, *machines]):
        raise _ArchiveRejected("is from a rehearsal with --tiny, whose times mean nothing")
    if not machines:
        raise _ArchiveRejected(
            f"does not show that it ran on a GPU: its {MACHINES} is missing, and probe.log may say why"
        )
    for rate in (machine["multiply_adds_per_second"] for machine in machines):
        if not rate >= LEAST_MULTIPLY_ADDS_PER_SECOND:
            raise _ArchiveRejected(
                f"is from a rehearsal: its device did {rate:.2g} multiply-adds a second, too few for a GPU"
            )

    gpus = [Gpu(**machine["gpu"]) for machine in machines]
    failures = reading.parse_json(members.get(FAMILIES, b"[]"))
    left_out = {failure["family"] for failure in failures}.union(*(machine["skipped"] for machine in machines))
    reports = [_report(members[name], gpus) for stage in REPORTS if (name := f"{stage}.json") in members]
    time = max(str(machine["time"]) for machine in machines)
    return Archive(time, set(map(str, left_out)), reports, list(_winners(members, gpus)), list(_tables(members, gpus)))


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _is_time(ms: Any) -> bool:
    return bool(0 < ms < math.inf)


def _report(text: bytes, gpus: list[Gpu]) -> tuple[Gpu, Report]:
    report = report_from_json(reading.parse_json(text))
    report.versions = {name: str(version) for name, version in report.versions.items()}
    for cell in report.cells:
        _require(FLASHGEN in cell.entries and isinstance(cell.model, str), "a cell lacks flashgen's entry or its model")
        _require(cell.config is None or cell.config["family"], "a config has no family")
        for entry in cell.entries.values():
            _require(_is_time(entry.time_ms) if entry.status == "ok" else entry.time_ms is None, "a time is wrong")
    return {f"{gpu.name}, {gpu.sms} SMs": gpu for gpu in gpus}[report.gpu], report


def _winners(members: dict[str, bytes], gpus: list[Gpu]) -> Iterator[Winner]:
    for name, text in members.items():
        if re.fullmatch(rf"{CACHE}/winners/[^/]+/[^./][^/]*\.measured\.json", name):
            try:
                winner = winners.parse(text)
            except winners.NewerFormat:
                raise _ArchiveRejected("is from a newer flashgen: use the checkout that made it") from None
            if not (winner and winner.origin == "measured" and winner.gpu in gpus):
                raise ValueError(f"{Path(name).name} is no measured record of this run's GPU")
            yield winner


def _tables(members: dict[str, bytes], gpus: list[Gpu]) -> Iterator[TimingTable]:
    """Yields the timing tables that hold at least one time."""
    for name, text in members.items():
        if match := re.fullmatch(r"(table-[0-9]{1,3})\.csv", name):
            about = reading.parse_json(described := members[f"{match[1]}.json"])
            gpu, reader = Gpu(**about["limits"]), csv.DictReader(io.StringIO(text.decode()))
            _require(gpu in gpus and Problem(**about["problem"]) and about["pinned"], f"{name} is of another GPU")
            _require(set(COLUMNS) <= set(reader.fieldnames or ()), f"{name} lacks a column")
            times = [float(row["measured_ms"]) for row in reader if row["outcome"] == "ok"]
            _require(all(map(_is_time, times)), f"a time in {name} is wrong")
            if times:
                yield TimingTable(gpu, match[1], len(times), text, described)
