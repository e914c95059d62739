"""The `flashgen list` command."""

from pathlib import Path

from flashgen.cache import Cache, Winner
from flashgen.cli.options import CacheOption, DeviceOption, JsonOption, ProblemOptions, gpu_of, with_problem_options
from flashgen.cli.output import note, print_json, print_table
from flashgen.kernels import describe
from flashgen.problem import Bucket


def winners_on_hand(cache: Cache, options: ProblemOptions, device: str | None) -> list[tuple[Path, Winner]]:
    """Returns the records that match the options, for one device's GPU model or for all."""
    model = "*" if device is None else gpu_of(device).model
    return [(path, winner) for path, winner in cache.winners(f"{model}/*") if options.admits(winner.problem)]


@with_problem_options
def list_winners(
    options: ProblemOptions, device: DeviceOption = None, cache: CacheOption = None, json: JsonOption = False
) -> None:
    """List the winners on hand: all of your own, and those that ship for this machine's GPU. Options narrow it."""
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
        print_table(
            ("from", "GPU", "problem", "ms", "origin", "config"),
            [(place, w.gpu.name, w.problem, f"{w.time_ms:.4g}", w.origin, describe(w.config)) for place, w in rows],
        )
    elif any(store.owns(path) or winner.gpu.model == model for path, winner in store.winners("*/*")):
        note("None of the winners on hand match these options: leave some out to see more.")
    else:
        note(f"No winners in {store.path}: run `flashgen tune`.")
