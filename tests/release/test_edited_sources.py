"""A source that a release wrote and a user edited still verifies, loads and exports, and C callers still build."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import flashgen
from tests.release.fixtures import RELEASES, files, unpack
from tests.release.reference import TOLERANCES, check_call
from tests.release.using import EXPORT, command, example_outputs, run

QUICK = "mma-paged", "simt"
CASES = [
    pytest.param(release, path.parent.name, marks=() if path.parent.name in QUICK else pytest.mark.slow)
    for release in RELEASES
    for path in map(Path, files(release, "sources"))
    if path.name == "k.cu"
]


def header_as_assertions(header):
    """A C file that compiles only where each status, field and function of this header is as it was."""
    header = re.sub(r"//.*", "", header)
    lines = ['#include "my_attn.h"']
    for value, status in enumerate(re.findall(r"\bMY_ATTN_(?:OK|ERROR_\w+)", header)):
        lines.append(f'_Static_assert({status} == {value}, "{status}");')
    for body, struct in re.findall(r"typedef struct \{([^}]*)\} (\w+);", header):
        for kind, names in re.findall(r"\s*([^;]*?[ *])(\w+(?:, \w+)*);", body):
            for place, name in enumerate(names.split(", ")):
                holds = f"__builtin_types_compatible_p(__typeof__((({struct} *)0)->{name}), {kind})"
                if struct != "my_attn_args":  # strides are also written as {batch, row, head}
                    holds += f" && offsetof({struct}, {name}) == {place} * sizeof({kind})"
                lines.append(f'_Static_assert({holds}, "{struct}.{name}");')
    functions = dict(map(reversed, re.findall(r"^(\w.*\b(my_attn_\w+)\(.*\);)", header, re.MULTILINE)))
    assert len(functions) >= 7 and any("my_attn_args.workspace_bytes" in line for line in lines)
    linked = ", ".join(f"(void *){name}" for name in functions)
    return "\n".join([*lines, *functions.values(), f"void *linked[] = {{{linked}}};", "int main(void) { return 0; }"])


@pytest.mark.parametrize(("release", "name"), CASES)
def test_an_edited_source_verifies_loads_and_exports(release, name, empty_folder):
    unpack(release, "sources", f"{name}/")
    case = json.loads(Path("case.json").read_text())
    problem, source = flashgen.Problem(**case["problem"]), Path("k.cu").read_bytes()

    (check,) = command("verify --source k.cu")  # the file alone says what it is, and for which GPU
    assert (check["passed"], check["level"], check["source"]) == (True, "full", "k.cu")

    kernel = flashgen.load(problem, source="k.cu", device=f"emu:{case['gpu']}", config=case["pins"])
    assert kernel.origin == "pinned" and case["mark"] in kernel.ptx
    check_call(kernel)

    about = command(f"export {EXPORT} --source k.cu {case['options']}")
    assert about["check"]["passed"] and case["mark"] in Path("attn/my_attn.cu").read_text()
    assert set(case["files"]) <= {path.name for path in Path("attn").iterdir()}
    assert Path("k.cu").read_bytes() == source

    released = Path("my_attn.h").rename("released.h")  # or #include would find it before today's
    Path("caller.c").write_text(header_as_assertions(released.read_text()))
    run("gcc", "-std=c11", "-Wall", "-Werror", "-Iattn", "-o", "caller", "caller.c", "attn/my_attn.c", "-ldl")

    # The release's example runs on today's launcher, and gives what it gave then.
    outputs = example_outputs("my_attn_example.c", released, case["gpu"])
    assert outputs.keys() == case["example"].keys()
    for array, then in case["example"].items():
        tolerance = TOLERANCES[problem.dtype] * np.abs(then).max(initial=0, where=np.isfinite(then))
        np.testing.assert_allclose(outputs[array], then, rtol=0, atol=tolerance, err_msg=array)


@pytest.mark.slow
def test_a_source_in_a_released_export_keeps_that_export_s_problem(release, empty_folder):
    unpack(release, "sources", "simt/")
    Path("k.cu").rename("my_attn.cu")
    then = json.loads(Path("my_attn.flashgen.json").read_text())
    now = command(f"export {EXPORT} --source my_attn.cu")
    assert flashgen.Problem(**now["problem"]) == flashgen.Problem(**then["problem"])
