"""The `flashgen tune` command."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from flashgen.cache import Cache
from flashgen.cli import parsing
from flashgen.cli.options import CacheOption, JsonOption, ProblemOptions, chosen_device, with_problem_options
from flashgen.cli.output import note, print_json, print_table
from flashgen.devices import device_names, names_several, open_device
from flashgen.errors import ArgumentError
from flashgen.gpus import Gpu
from flashgen.models import ModelWorkload, read_model, workload

if TYPE_CHECKING:
    from flashgen.cli.tune_reporter import TuneReporter
    from flashgen.tuning import SearchRunner


@with_problem_options
def tune(
    options: ProblemOptions,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="NAME",
            help="Tune a model's prefill and decode: a config.json, its folder, or a Hugging Face name. "
            "Problem options override what it says.",
        ),
    ] = None,
    tensor_parallel: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Divide the model's heads among N GPUs.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the problems and assumptions, and stop.")] = False,
    trials: Annotated[
        int | None, typer.Option(help="Configs to try for each problem, earlier runs' included. Default: 40.")
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Try configs for this long in all, besides the defaults: 90s, 5m, 1h."),
    ] = None,
    sampler: Annotated[
        str, typer.Option(metavar="NAME", help="The Optuna sampler that picks the configs: guided, tpe or random.")
    ] = "guided",
    storage: Annotated[
        str | None,
        typer.Option(metavar="URL", help="An Optuna storage that also gets every trial: sqlite:///searches.db."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            help="cuda:N or emu:NAME, as in other commands; cuda:all or a comma list spreads the problems out.",
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Spread the problems over a Dask cluster: tcp://HOST:PORT, or its .json file."
        ),
    ] = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Search for the fastest correct kernel, and store it. The same command resumes an interrupted search."""
    from flashgen import tuning  # it is slow to import, and no other command needs it
    from flashgen.cli.tune_reporter import TuneReporter

    seconds = None if budget is None else parsing.seconds("--budget", budget)
    plan = tuning.checked_plan(trials, seconds, sampler, None if dry_run else storage)
    if scheduler is not None and device is not None:
        raise ArgumentError(
            "--device has no effect with --scheduler: each worker takes its own FLASHGEN_DEVICE or cuda:0"
        )
    store = Cache(cache, strict=False)
    reporter = TuneReporter(functools.partial(_workload, options, model, tensor_parallel), store, seconds, json)
    with _runners(device, scheduler) as (runners, arrivals):
        gpus = [runner.gpu_info.gpu for runner in runners]
        reporter.prepare(gpus, lenient=model is not None, say=print if dry_run and not json else note)
        if dry_run:
            _print_problems(reporter, json)
            return
        spread = scheduler is not None or len(gpus) > 1
        try:
            with reporter.showing(spread):
                tuning.JobScheduler(store, reporter, plan, skip_tuned=spread).run(runners, arrivals)
        except KeyboardInterrupt:
            note("Interrupted. Every finished trial is saved: run the same command to resume.")
            raise
    reporter.conclude()


@contextlib.contextmanager
def _runners(
    device: str | None, scheduler: str | None
) -> Iterator[tuple[list["SearchRunner"], Callable[[], list["SearchRunner"]]]]:
    """Yields the runners that are available now, and a function that returns those that join later."""
    from flashgen.tuning import LocalRunner, cluster

    if scheduler is None:
        text = device or os.environ.get("FLASHGEN_DEVICE", "")
        names = device_names(text) if names_several(text) else [chosen_device(device)]
        with contextlib.ExitStack() as held:
            yield [held.enter_context(LocalRunner(open_device(name))) for name in names], list
    else:
        with cluster.connect(scheduler, note) as workers:
            yield workers.first_runners(), workers.arrivals


def _workload(options: ProblemOptions, model: str | None, tensor_parallel: int | None, gpu: Gpu) -> ModelWorkload:
    if model is not None:
        choices, has_bf16 = options.combinations(), gpu.half_dtype == "bf16"
        return workload(read_model(model), choices, has_bf16=has_bf16, tensor_parallel=tensor_parallel or 1)
    if tensor_parallel is not None:
        raise ArgumentError("--tensor-parallel divides a model's heads: add --model, or give one GPU's with --heads")
    return ModelWorkload({problem: [] for problem in options.problems(gpu)}, [])


def _print_problems(reporter: "TuneReporter", json: bool) -> None:
    if json:
        problems = dict.fromkeys(problem for planned in reporter.plans.values() for problem in planned)
        print_json([problem.as_dict() for problem in problems])
        return
    for model, planned in reporter.plans.items():
        if len(reporter.plans) > 1:
            print(f"On {model}:")
        print_table(None, [(problem, ", ".join(uses)) for problem, uses in planned.items()])
