"""Files of problems: the log that FLASHGEN_RECORD names, and the list that `flashgen tune --dry-run --json` prints."""

import inspect
import itertools
import json
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flashgen.errors import ArgumentError
from flashgen.problem import AttentionSpec, Problem
from flashgen.reading import PastLimit, read_bytes
from flashgen.scalars import shown
from flashgen.spec.functions import UserFunction

MAX_ENTRIES = 10_000  # distinct ones
MAX_CUT_LINES = 100
FEW_BUCKETS = 16  # a log's class with more than these is thinned

_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(Problem).parameters.items()}
_REQUIRED = [name for name, default in _DEFAULTS.items() if default is inspect.Parameter.empty]
_BLANK = re.compile(r"[\s,\ufeff]*")  # each of several joined files may bring its own byte order mark
_LINE_END = re.compile(r'[\n\ufeff]|\{"batch"|\Z')  # a joined log starts right behind a line that was cut
_UNFINISHED = re.compile(r"(t|tru?|f|fa|fals?|n|nul?|-|\.|e[+-]?)?\ufffd?")
_DECODER = json.JSONDecoder()


class ListedProblem(NamedTuple):
    """An empty problem asks only for the kernels that copy, append, merge or build its block mask."""

    problem: Problem
    config: Mapping[str, object] | None = None  # the knobs that `flashgen.load` pinned
    source: str | None = None  # the path of the edited kernel that it was given

    @property
    def key(self) -> Hashable:
        """Entries with one key get the same kernel."""
        problem, pins = self.problem, frozenset((self.config or {}).items())
        return problem.spec, problem.bucket, problem.empty, pins, self.source

    @property
    def is_call(self) -> bool:
        """Whether it needs an attention kernel from the templates."""
        return not (self.problem.empty or self.source)

    def to_line(self) -> str:
        """Returns the fields that differ from their defaults. Every line has the batch first."""
        every = self.problem.as_dict().items()
        fields = {name: value for name, value in every if name in ("batch", "dtype") or value != _DEFAULTS[name]}
        loaded = {"config": self.config, "source": self.source}
        return json.dumps(fields | {name: value for name, value in loaded.items() if value})


def helpers_entry(mask_mod: UserFunction | None = None) -> ListedProblem:
    """Returns the entry that asks for the copy kernels alone, or also for those that build this function's mask."""
    return ListedProblem(Problem(heads=1, seqlen_q=0, head_dim=1, mask_mod=mask_mod, block_mask=mask_mod is not None))


class ProblemsFile(NamedTuple):
    entries: list[ListedProblem]  # all that must be built for a strict process
    notes: list[str]  # a sentence for each thing that was left out


def read_problems(source: str) -> ProblemsFile:
    """Reads a file, standard input for "-", or the JSON itself. It runs no code, and raises ArgumentError.

    A list is taken as it is. Of a log's lines, one is kept for each class and bucket.
    """
    if source.lstrip().startswith(("{", "[")) and not os.path.exists(source):  # noqa: PTH110 (any length)
        name, text = "--problems", source
    else:
        name = "standard input" if source == "-" else source
        try:
            data = read_bytes(Path("/dev/stdin" if source == "-" else source).expanduser())
        except PastLimit as error:
            raise ArgumentError(f"{name} is {error}: split it, or record again") from None
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ArgumentError(f"cannot read {name} ({cause}): name the file that FLASHGEN_RECORD wrote") from None
        text = data.decode(json.detect_encoding(data), "replace")

    listed, logged, notes = parse_problems(text, name)
    if not listed and not logged:
        raise ArgumentError(f"{name} holds no whole problem: run a program that calls flashgen under FLASHGEN_RECORD")
    distinct = list({entry.key: entry for entry in reversed(logged)}.values())
    kept = _thinned(distinct)
    if len(kept) < len(distinct):
        notes.append(
            f"{name} has {len(distinct)} problems, of which {len(kept)} are taken: "
            "a measured winner also serves the sizes within a factor of two."
        )
    return ProblemsFile(listed + [entry for entry in logged if kept.get(entry.key) is entry], notes)


def parse_problems(text: str, name: str) -> tuple[list[ListedProblem], list[ListedProblem], list[str]]:
    """Returns the entries in lists, those outside any, and a note for each line that was cut short."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    found: dict[bool, dict[str, ListedProblem]] = {True: {}, False: {}}
    notes: list[str] = []
    in_list, at = False, 0

    def place(position: int) -> str:
        return f"{name}, line {text.count(chr(10), 0, position) + 1}"

    while (at := _past_blanks(text, at)) < len(text):
        if text[at] == "[]"[in_list]:
            in_list, at = not in_list, at + 1
            continue
        try:
            fields, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if in_list or len(notes) == MAX_CUT_LINES or not (end := _end_if_cut(text, at)):
                cause = error.msg.lower().removesuffix(" at").removesuffix(" starting")
                raise ArgumentError(f"{place(error.pos)}: this is not JSON ({cause}): correct or remove it") from None
            notes.append(f"{place(at)} was cut short, and is skipped.")
        except (ValueError, RecursionError):
            raise ArgumentError(f"{place(at)}: a number is too long, or lists are nested too deeply") from None
        else:
            try:
                if text[at:end] not in found[in_list]:
                    found[in_list][text[at:end]] = entry_from(fields)
            except ArgumentError as error:
                raise ArgumentError(f"{place(at)}: {error}") from None
            if len(found[True]) + len(found[False]) > MAX_ENTRIES:
                raise ArgumentError(f"{place(at)}: this passes the limit of {MAX_ENTRIES} problems: split the file")
        at = end
    if in_list:
        raise ArgumentError(f"{place(len(text.rstrip()))}: the list has no end, so it was cut short: write it again")
    return list(found[True].values()), list(found[False].values()), notes


def _past_blanks(text: str, at: int) -> int:
    blanks = _BLANK.match(text, at)
    return blanks.end() if blanks else at


def _end_if_cut(text: str, start: int) -> int:
    """Returns where the line ends if it is only the beginning of an object, as a killed writer leaves it, or else 0."""
    end = next(_LINE_END.finditer(text, start + 1)).start()
    line, following = text[start:end].rstrip(), _past_blanks(text, end)
    if line.startswith("{") and text[following : following + 1] in ("{", "[", ""):
        try:
            _DECODER.raw_decode(line)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or _UNFINISHED.fullmatch(line, error.pos):
                return end
    return 0


def entry_from(fields: Any) -> ListedProblem:
    if not isinstance(fields, dict):
        raise ArgumentError(f"{shown(fields)} is no problem: write an object with the fields of flashgen.Problem")
    config, source = fields.pop("config", None), fields.pop("source", None)
    if unknown := [name for name in fields if name not in _DEFAULTS]:
        raise ArgumentError(
            f"a problem has no field {shown(unknown[0])}: name a log from FLASHGEN_RECORD or the output of "
            "`flashgen tune --dry-run --json`, and upgrade flashgen if a newer one wrote it"
        )
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ArgumentError(f"the problem lacks {' and '.join(missing)}: every one needs {', '.join(_REQUIRED)}")
    if config is not None and (not isinstance(config, dict) or any(type(x) in (list, dict) for x in config.values())):
        raise ArgumentError(f'config is {shown(config)}: give one value for each knob, such as {{"block_m": 64}}')
    if not isinstance(source, str | None):
        raise ArgumentError(f"source is {shown(source)}: give the path of an edited kernel")
    return ListedProblem(Problem(**fields), config, source)


def _thinned(entries: Iterable[ListedProblem]) -> dict[Hashable, ListedProblem]:
    """Returns the entries to keep, by key. A server meets hundreds of buckets in one class, and a measured winner
    serves the buckets next to its own."""
    kept: list[ListedProblem] = []
    classes: dict[AttentionSpec, dict[tuple[int, ...], ListedProblem]] = {}
    for entry in entries:
        if entry.config or not entry.is_call:
            kept.append(entry)
        else:
            classes.setdefault(entry.problem.spec, {})[tuple(map(int.bit_length, entry.problem.bucket))] = entry
    for points in classes.values():
        kept += map(points.__getitem__, _cover(set(points)) if len(points) > FEW_BUCKETS else points)
    return {entry.key: entry for entry in kept}


def _cover(points: set[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """Yields few of the points, so that each point is within one step of one of them along every axis."""

    def near(point: tuple[int, ...]) -> set[tuple[int, ...]]:
        return points.intersection(itertools.product(*((x - 1, x, x + 1) for x in point)))

    left = set(points)
    for point in sorted(points, reverse=True):
        if point in left:
            best = max(near(point), key=lambda other: (len(near(other) & left), other))
            left -= near(best)
            yield best
