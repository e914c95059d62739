"""The `flashgen tune` command."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from flashgen.cache import Cache
from flashgen.cli import parsing
from flashgen.cli.options import CacheOption, JsonOption, chosen_device
from flashgen.cli.output import note
from flashgen.cli.workloads import Workload, with_workload
from flashgen.devices import device_names, names_several, open_device
from flashgen.errors import ArgumentError
from flashgen.runtime.building import build_entries
from flashgen.scalars import counted

if TYPE_CHECKING:
    from flashgen.tuning import SearchRunner


@with_workload
def tune(
    work: Workload,
    trials: Annotated[
        int | None,
        typer.Option(metavar="N", help="Configs to try for each problem, earlier runs' included.", show_default="40"),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Try configs for this long in all, besides the defaults: 90s, 5m, 1h."),
    ] = None,
    sampler: Annotated[
        str, typer.Option(metavar="NAME", help="The Optuna sampler: guided, tpe or random.", show_default="guided")
    ] = "guided",
    storage: Annotated[
        str | None,
        typer.Option(metavar="URL", help="An Optuna storage that also gets every trial: sqlite:///searches.db."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            metavar="NAME",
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
    """Search for the fastest correct kernel, and store it.

    The same command resumes an interrupted search.
    """
    from flashgen import tuning  # it is slow to import, and no other command needs it
    from flashgen.cli.tune_reporter import TuneReporter

    seconds = None if budget is None else parsing.seconds("--budget", budget)
    plan = tuning.checked_plan(trials, seconds, sampler, None if work.dry_run else storage)
    if scheduler is not None and device is not None:
        raise ArgumentError(
            "--device has no effect with --scheduler: each worker takes its own FLASHGEN_DEVICE or cuda:0"
        )
    store = Cache(cache, strict=False)
    reporter = TuneReporter(work, store, seconds, json)
    with _runners(device, scheduler) as (runners, arrivals):
        gpus = [runner.gpu_info.gpu for runner in runners]
        reporter.prepare(gpus)
        if work.dry_run:
            work.show(reporter.plans, store)
            return
        spread = scheduler is not None or len(gpus) > 1
        try:
            with reporter.showing():
                tuning.JobScheduler(store, reporter, plan, skip_tuned=spread).run(runners, arrivals)
        except KeyboardInterrupt:
            note("Interrupted. Every finished trial is saved: run the same command to resume.")
            raise
    reporter.conclude()
    for gpu in reporter.plans if work.from_file else ():  # also those that were skipped, pinned or only copy
        built = build_entries(work.entries(gpu), gpu, store)
        note(f"Ready for a strict process on {gpu.name}: {counted(len(built), 'attention kernel')}.")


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
