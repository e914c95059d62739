"""Finds a command's problems: from its problem options, from `--model`, or from `--problems`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import typer

from flashgen.cache import Cache
from flashgen.cache.problem_files import ListedProblem, ProblemsFile, read_problems
from flashgen.cli import parsing
from flashgen.cli.options import ProblemOptions, with_parameters, with_problem_options
from flashgen.cli.output import note, print_json, say
from flashgen.cli.tables import NUMBER, problem_table
from flashgen.errors import ArgumentError
from flashgen.gpus import Gpu
from flashgen.kernels import default_family, stored_variant
from flashgen.models import Model, read_model, workload
from flashgen.problem import Problem
from flashgen.scalars import counted

_SECTION = "Problems from a model or a file"


def _option(name: str, metavar: str | None, help_text: str, **limits: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=help_text, rich_help_panel=_SECTION, **limits)


@dataclass(frozen=True)
class WorkloadOptions:
    model: Annotated[
        str | None,
        _option(
            "--model",
            "NAME",
            "A model's prefill and decode: a config.json, its folder, or a Hugging Face name. "
            "Problem options override what it says.",
        ),
    ] = None
    tensor_parallel: Annotated[
        int | None, _option("--tensor-parallel", "N", "Divide the model's heads among N GPUs.", min=1)
    ] = None
    decode_batch: Annotated[
        str | None, _option("--decode-batch", "N", "The model's batches in decoding. --batch is then prefill's alone.")
    ] = None
    problems: Annotated[
        str | None,
        _option(
            "--problems",
            "FILE",
            "A log from FLASHGEN_RECORD, or the output of --dry-run --json; also - for stdin, or the JSON itself. "
            "Problem options filter it.",
        ),
    ] = None
    dry_run: Annotated[bool, _option("--dry-run", None, "Number the problems, show their families, and stop.")] = False
    pick: Annotated[str | None, _option("--pick", "N", "Take only these numbers of --dry-run's table: 2 or 1,3.")] = (
        None
    )


class PlannedProblem(NamedTuple):
    number: int
    problem: Problem
    layers: Sequence[str] = ()  # those of the model that call it
    pins: Mapping[str, object] = {}  # the knobs that the recorded program pinned


class Workload:
    """Lists the problems for any GPU. It reads a model or a file once, and prints each note once."""

    def __init__(self, options: ProblemOptions, source: WorkloadOptions, json: bool) -> None:
        if source.model is not None and source.problems is not None:
            raise ArgumentError("--model and --problems each name all the problems: give one of them")
        if source.model is None and source.tensor_parallel is not None:
            raise ArgumentError(
                "--tensor-parallel divides a model's heads: add --model, or give one GPU's with --heads"
            )
        if source.model is None and source.decode_batch is not None:
            raise ArgumentError("--decode-batch is for a model's decoding: add --model, or use --batch with --kvcache")
        self.options, self.dry_run, self.from_file = options, source.dry_run, source.problems is not None
        self.named = self.from_file or source.model is not None  # so the user did not choose the sizes
        self._source, self._json = source, json
        self._decode_batches = parsing.sizes("--decode-batch", source.decode_batch)
        self._picked = parsing.sizes("--pick", source.pick)
        self._said: set[str] = set()

    def refuse(self, reason: str) -> None:
        """Raises if any option of this kind was given. The reason says where the problems come from instead."""
        for name, value in vars(self._source).items():
            if value not in (None, False):
                raise ArgumentError(f"--{name.replace('_', '-')} does not apply, because {reason}")

    def plan(self, gpu: Gpu) -> list[PlannedProblem]:
        """Returns the picked problems. There are none only if a file has just helpers and edited kernels."""
        if self._source.model is not None:
            found = workload(
                self._model,
                self.options.combinations(),
                has_bf16=gpu.half_dtype == "bf16",
                tensor_parallel=self._source.tensor_parallel or 1,
                decode_batches=self._decode_batches,
            )
            self._tell(found.reading, *(f"Assumed: {assumption}" for assumption in found.notes))
            rows = [PlannedProblem(n, problem, layers) for n, (problem, layers) in enumerate(found.problems.items(), 1)]
        elif self.from_file:
            edited = (
                f"{one.source} is an edited kernel, which is only built." for one in self._file.entries if one.source
            )
            self._tell(*self._file.notes, *edited)
            entries = [one for one in self._file.entries if one.is_call and self.options.admits(one.problem)]
            if not entries and self.options.values():
                raise ArgumentError("problem options filter --problems, and none of its problems has them all")
            rows = [PlannedProblem(n, one.problem, (), one.config or {}) for n, one in enumerate(entries, 1)]
        else:
            rows = [PlannedProblem(n, problem) for n, problem in enumerate(self.options.problems(gpu), 1)]
        if max(self._picked, default=0) > len(rows):
            raise ArgumentError(
                f"--pick has {max(self._picked)}, and --dry-run lists only {counted(len(rows), 'problem')}"
            )
        return [row for row in rows if not self._picked or row.number in self._picked]

    def some(self, gpu: Gpu) -> list[PlannedProblem]:
        """Returns the same, for a command that needs at least one problem."""
        if not (rows := self.plan(gpu)):
            raise ArgumentError("--problems has only helpers and edited kernels: `flashgen cache build` takes those")
        return rows

    def entries(self, gpu: Gpu) -> list[ListedProblem]:
        """Returns all that a strict process needs built."""
        others = [one for one in self._file.entries if not one.is_call] if self.from_file else []
        return [ListedProblem(row.problem, row.pins) for row in self.plan(gpu)] + others

    def show(self, plans: Mapping[Gpu, Sequence[PlannedProblem]], cache: Cache) -> None:
        """Prints a dry run."""
        if self._json:
            problems = dict.fromkeys(row.problem for rows in plans.values() for row in rows)
            print_json([problem.as_dict() for problem in problems])
            return
        for place, (gpu, rows) in enumerate(plans.items()):
            print("\n" * bool(place or self._said) + plan_table(rows, gpu, cache))

    def _tell(self, *sentences: str) -> None:
        for sentence in sentences:
            if sentence and sentence not in self._said:
                self._said.add(sentence)
                (say if self.dry_run and not self._json else note)(sentence)

    @functools.cached_property
    def _model(self) -> Model:
        return read_model(self._source.model or "")

    @functools.cached_property
    def _file(self) -> ProblemsFile:
        return read_problems(self._source.problems or "")


def plan_table(rows: Sequence[PlannedProblem], gpu: Gpu, cache: Cache) -> str:
    """Returns the numbered problems, each with the family that a call would run now. It compiles nothing."""

    def columns(row: PlannedProblem) -> dict[str, object]:
        winners = [] if row.pins else cache.winners_for(row.problem, gpu)
        stored = (variant.family for one in winners if (variant := stored_variant(row.problem, gpu, one.config)))
        return {
            NUMBER: row.number,
            "family": next(stored, None) or default_family(row.problem, gpu, row.pins),
            "pinned": " ".join(f"{knob}={value}".lower() for knob, value in row.pins.items()),
            "used by": ", ".join(row.layers),
        }

    title = f"{counted(len(rows), 'problem')} on {gpu.name}"
    return f"{title}\n{problem_table([(row.problem, columns(row)) for row in rows])}" if rows else title


def with_workload(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these options and the problem options, in place of its first parameter, a Workload."""
    shared = inspect.signature(WorkloadOptions).parameters

    def call(options: ProblemOptions, **given: Any) -> None:
        source = WorkloadOptions(**{name: given.pop(name) for name in shared})
        command(Workload(options, source, given["json"]), **given)

    parameters = [*inspect.signature(command).parameters.values(), *shared.values()]
    return with_problem_options(with_parameters(call, command, parameters))
