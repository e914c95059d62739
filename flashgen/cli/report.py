"""The `flashgen report` command."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from flashgen.cache import Cache
from flashgen.cli.backups import back_up
from flashgen.cli.listing import winners_on_hand
from flashgen.cli.options import CacheOption, DeviceOption, JsonOption, ProblemOptions, gpu_of, with_problem_options
from flashgen.cli.output import note, print_json, write_file
from flashgen.errors import ArgumentError, CacheError, FlashgenWarning


@with_problem_options
def report(
    options: ProblemOptions,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The page.", show_default="report.html")
    ] = Path("report.html"),
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Write one HTML page that shows every search in the cache."""
    from flashgen.report import as_json, histories, is_unedited_page, render_page  # no other command needs its lexer

    store = Cache(cache)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FlashgenWarning)
        found = histories(store, winners_on_hand(store, options, device), _wanted_logs(store, options, device))
    messages = [str(warning.message) for warning in caught]
    for message in messages:
        note(f"warning: {message}")
    if not found and options.values():
        raise CacheError(
            f"nothing in {store.path} matches these options: run `flashgen tune` with them, or leave some out"
        )
    page = render_page(store, found, messages)
    back_up(output, is_unedited_page)
    write_file(output, page)

    own = sum(not history.shipped for history in found)
    if not own:
        note(f"No searches of your own in {store.path}: run `flashgen tune`.")
    if json:
        print_json({"output": str(output), "warnings": messages, "searches": [as_json(history) for history in found]})
    else:
        print(f"Wrote {output}: {own} of your searches, and {len(found) - own} of the shipped winners")


def _wanted_logs(store: Cache, options: ProblemOptions, device: str | None) -> Callable[[Path], bool]:
    """Returns a filter for the logs that have no record. It accepts the file names that `tune` would write."""
    if device is None and not options.values():
        return lambda path: True
    gpu, names = gpu_of(device), set()
    with contextlib.suppress(ArgumentError):  # a filter need not make a whole problem
        problems, executors = options.problems(gpu), ("hardware", "emulator")
        names = {store.trial_log(problem, gpu, executor).path.name for problem in problems for executor in executors}
    return lambda path: (
        (device is None or path.parent.name == gpu.model) and (path.name in names or not options.values())
    )
