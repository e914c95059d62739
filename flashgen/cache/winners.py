"""A winner's record: the small JSON file that outlasts cubins, templates and compilers."""

import dataclasses
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from flashgen.cache import files
from flashgen.errors import warn
from flashgen.gpus import Gpu
from flashgen.problem import RELEASED_FIELDS, Problem
from flashgen.reading import parse_json

FORMAT = 2  # a record that the first release can use says 1, and that release leaves any other alone
RELEASED_BACKWARD_DIM = 256

Origin = Literal["measured", "estimated"]


class NewerFormat(Exception):
    """A later flashgen wrote this record."""


@dataclass(frozen=True)
class Winner:
    """The best config that a search found. `time_ms` was measured on the GPU, or estimated, as `origin` says."""

    problem: Problem
    gpu: Gpu
    config: dict[str, Any]
    time_ms: float
    origin: Origin
    trials: int
    default: dict[str, Any]  # the config that would have run without tuning, and its time
    cubin_sha256: str
    check: dict[str, Any]  # where and how the cubin passed the correctness check
    timing: dict[str, Any]  # how the time was found
    versions: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        problem = self.problem.to_json()
        widest = max(self.problem.head_dim, self.problem.value_dim)
        is_new = len(problem) > RELEASED_FIELDS or (self.problem.backward and widest > RELEASED_BACKWARD_DIM)
        plain = dataclasses.asdict(dataclasses.replace(self, problem=problem))  # type: ignore[arg-type]
        return {"format": FORMAT if is_new else 1, **plain}


def record_path(root: Path, winner: Winner) -> Path:
    """Estimates and measurements have separate files, so no race can put one in place of the other."""
    name = f"{winner.problem.spec}_{winner.problem.bucket}.{winner.origin}.json"
    return root / "winners" / winner.gpu.model / name


def encode(winner: Winner) -> bytes:
    return (json.dumps(winner.to_json(), indent=1) + "\n").encode()


def parse(text: bytes) -> Winner | None:
    """Returns the record, or None if it is damaged. Raises NewerFormat."""
    try:
        fields = parse_json(text)
        if fields["format"] > FORMAT:
            raise NewerFormat
        fields |= {"problem": Problem(**fields["problem"]), "gpu": Gpu(**fields["gpu"])}
        winner = Winner(**{field.name: fields[field.name] for field in dataclasses.fields(Winner)})
        whole = (
            isinstance(winner.config["family"], str)
            and isinstance(winner.check["on"], str)
            and isinstance(winner.default["config"]["family"], str)
            and (winner.default["time_ms"] is None or 0 < winner.default["time_ms"] <= sys.float_info.max)
            and isinstance(winner.trials, int)
            and winner.origin in ("measured", "estimated")
            and 0 < winner.time_ms <= sys.float_info.max
            and winner.gpu.model
        )
    except NewerFormat:
        raise
    except Exception:  # any error from a damaged file counts as a cache miss
        return None
    return winner if whole else None


def load(path: Path) -> Winner | None:
    text = files.read(path)
    if text is None:
        return None
    try:
        winner = parse(text)
    except NewerFormat:
        warn(f"the record {path} is from a newer flashgen and is left alone: upgrade flashgen to use it")
        return None
    if winner is None:
        warn(f"the record {path} is damaged and is not used: run `flashgen tune` for that problem again")
    return winner


def store(root: Path, winner: Winner) -> bool:
    path = record_path(root, winner)
    try:
        parse(files.read(path) or b"")
    except NewerFormat:
        warn(f"the winner is not stored, because {path} is from a newer flashgen: upgrade, or use another cache")
        return False
    return files.publish(root, path, encode(winner))
