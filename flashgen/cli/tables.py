"""Tables of problems, which state once what all rows share and give a column to what differs."""

from collections.abc import Iterable, Mapping, Sequence

from flashgen.cli.output import phrases, table, wrapped
from flashgen.problem import Problem

NUMBER = "#"
_SIZES = "batch", "heads", "length", "head dim", "dtype"  # the first parts of `str(problem)`, in its order


def parts(problem: Problem) -> list[str]:
    return str(problem).split(", ")


def shared(lists: Sequence[Iterable[str]]) -> list[str]:
    """Returns the items that every list has. One list shares nothing."""
    first, *others = map(list, lists)
    return [item for item in first if others and all(item in other for other in others)]


def problem_table(rows: Sequence[tuple[Problem, Mapping[str, object]]], knobs: Sequence[Sequence[str]] = ()) -> str:
    """Returns a table that fits the terminal. A row is a problem with further columns, and its knobs go below it."""
    features = [parts(problem)[len(_SIZES) :] for problem, _ in rows]
    common_features = shared(features)
    cells: list[dict[str, str]] = []
    for (problem, further), own in zip(rows, features, strict=True):
        sizes = {name: part.removeprefix(f"{name} ") for name, part in zip(_SIZES, parts(problem), strict=False)}
        sizes["length"] = " x ".join(_short(int(length)) for length in sizes["length"].split(" x "))
        cells.append(
            {
                NUMBER: "",
                **{name: phrases([size]) for name, size in sizes.items()},
                "features": phrases(feature for feature in own if feature not in common_features),
                **{name: str(value) for name, value in further.items()},
            }
        )
    same = [name for name in _SIZES if len(cells) > 1 and all(row[name] == cells[0][name] for row in cells)]
    columns = [name for name in cells[0] if name not in same and any(row[name] for row in cells)]
    texts = ([row[name] or "-" for name in columns] for row in cells)
    lines = table([phrases([name]) for name in columns], texts, fit=True)
    common = [f"{name} {cells[0][name]}".removeprefix("dtype ") for name in same] + common_features
    common_knobs = shared(knobs) if knobs else []
    for place, every in enumerate(knobs, 1):
        if differing := [knob for knob in every if knob not in common_knobs]:
            lines[place] += "\n" + wrapped("    " + " ".join(differing), 4)
    if common or common_knobs:
        lines.insert(0, wrapped(f"These {len(rows)}: {phrases(common + common_knobs)}"))
    return "\n".join(lines)


def _short(length: int) -> str:
    """Returns a length as `--seqlen` takes it."""
    return f"{length // 1024}k" if length and length % 1024 == 0 else str(length)
