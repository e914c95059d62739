"""The problems that were built ahead of time, one small file each.

Most have no winner, so only these files say which kernels pruning must keep, and which an upgrade must build again.
"""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

from flashgen.cache import binaries, files, layout
from flashgen.cache.problem_files import ListedProblem, entry_from
from flashgen.errors import warn
from flashgen.gpus import Gpu


class BuiltProblem(NamedTuple):
    path: Path
    entry: ListedProblem
    gpu: Gpu


def store(root: Path, entry: ListedProblem, gpu: Gpu) -> None:
    """Entries that get the same kernel share a file."""
    problem, pins = entry.problem, sorted((entry.config or {}).items())
    key = json.dumps([str(problem.spec), str(problem.bucket), problem.empty, pins, entry.source])
    path = root / "problems" / gpu.model / f"{binaries.checksum(key.encode())[: layout.CHECK_DIGITS]}.json"
    data = json.dumps({"problem": json.loads(entry.to_line()), "gpu": dataclasses.asdict(gpu)}).encode()
    if files.read(path) != data:
        files.publish(root, path, data)


def load_all(root: Path, gpu: Gpu | None) -> list[BuiltProblem]:
    found = []
    for path in layout.paths(root, "problems", gpu):
        fields = files.read_json(path) or {}
        try:
            found.append(BuiltProblem(path, entry_from(fields["problem"]), Gpu(**fields["gpu"])))
        except (LookupError, TypeError, ValueError):
            warn(f"{path} is damaged or from a newer flashgen, and is not used: build its problem again")
    return found
