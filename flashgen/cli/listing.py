"""The `flashgen list` command."""

from pathlib import Path
from typing import Annotated

import typer

from flashgen.cache import Cache, Winner
from flashgen.cli.options import CacheOption, DeviceOption, JsonOption, ProblemOptions, gpu_of, with_problem_options
from flashgen.cli.output import note, print_json, wrapped
from flashgen.cli.tables import problem_table
from flashgen.kernels import describe, outline
from flashgen.problem import Bucket
from flashgen.scalars import counted

FEW_ROWS = 8  # more winners than these get a table for each kind of call, whose rows differ less


def winners_on_hand(cache: Cache, options: ProblemOptions, device: str | None) -> list[tuple[Path, Winner]]:
    """Returns the records that match the options, for one device's GPU model or for all."""
    model = "*" if device is None else gpu_of(device).model
    return [(path, winner) for path, winner in cache.winners(f"{model}/*") if options.admits(winner.problem)]


@with_problem_options
def list_winners(
    options: ProblemOptions,
    knobs: Annotated[bool, typer.Option("--knobs", help="Show every knob, and not only the family and tile.")] = False,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """List your winners, and those that ship for this machine's GPU."""
    store, model = Cache(cache), gpu_of(device).model
    standing: dict[tuple[str, str, str, Bucket], tuple[str, Winner]] = {}
    records = winners_on_hand(store, options, device)
    for path, winner in sorted(records, key=lambda record: record[1].origin != "measured"):
        place = "cache" if store.owns(path) else "shipped"
        if place == "cache" or winner.gpu.model == model:
            key = place, winner.gpu.model, str(winner.problem.spec), winner.problem.bucket
            standing.setdefault(key, (place, winner))
    rows = [standing[key] for key in sorted(standing)]
    if json:
        print_json([{**winner.to_json(), "place": place} for place, winner in rows])
    elif rows:
        _print_winners(rows, knobs)
    elif any(store.owns(path) or winner.gpu.model == model for path, winner in store.winners("*/*")):
        note("None of the winners on hand match these options: leave some out to see more.")
    else:
        note(f"No winners in {store.path}: run `flashgen tune`.")


def _print_winners(rows: list[tuple[str, Winner]], knobs: bool) -> None:
    groups: dict[tuple[str, str, str, str], list[Winner]] = {}
    for place, winner in rows:
        groups.setdefault((place, winner.gpu.model, winner.gpu.name, winner.origin), []).append(winner)
    blocks = []
    for (place, _, gpu, origin), winners in groups.items():
        kinds: dict[tuple[bool, ...], list[Winner]] = {}
        for winner in winners:
            problem = winner.problem
            kind = problem.backward, problem.kvcache, problem.varlen and not problem.backward
            kinds.setdefault(kind if len(winners) > FEW_ROWS else (), []).append(winner)
        whose = "In your cache" if place == "cache" else "Shipped"
        title = wrapped(f"{whose}, for {gpu}: {counted(len(winners), 'winner')}, with {origin} times")
        blocks.append(f"{title}\n" + "\n\n".join(_table(kinds[kind], knobs) for kind in sorted(kinds)))
    if not knobs:
        blocks.append("A kernel is its family and block_m x block_n. --knobs shows its other knobs.")
    print("\n\n".join(blocks))


def _table(winners: list[Winner], knobs: bool) -> str:
    rows = [(one.problem, {"ms": f"{one.time_ms:.4g}", "kernel": outline(one.config)}) for one in winners]
    return problem_table(rows, [describe(one.config).split()[1:] for one in winners] if knobs else ())
