"""The flex suite: its cases, what FlexAttention is given for each, and the report against the goal."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

from flashgen import cli
from flashgen.bench import PEERS, Report, candidates, functions, suite_for
from flashgen.bench.peers import Unsupported, pytorch
from flashgen.bench.peers.graphs import as_pytorch
from flashgen.bench.results import report_from_json
from flashgen.checking.compact import BenchmarkInputs
from flashgen.cli.bench import print_report
from flashgen.gpus import GPUS
from flashgen.spec.tracer import trace
from tests.bench.test_command import SMALL, bench
from tests.bench.test_peers import error_ratio
from tests.bench.test_results import cell
from tests.spec import user_functions

NAMES = ["document", "prefix", "window", "neighbourhood", "ALiBi"]
SUITE = suite_for("flex", GPUS["h100"]).problems
SHORT = {name: problem for problem, name in SUITE.items() if problem.seqlen_q == 4096 and not problem.backward}


def test_it_has_both_passes_of_each_case_at_each_length():
    found = [(problem.seqlen_q, name, problem.backward) for problem, name in SUITE.items()]
    assert found == [(length, name, way) for length in (16384, 4096) for name in NAMES for way in (False, True)]


@pytest.mark.parametrize("name", NAMES)
def test_both_libraries_get_the_lists_that_pytorch_would_build(name):
    problem = SHORT[name]
    compact = BenchmarkInputs(problem)
    small = {key: torch.from_numpy(array) for key, array in compact.small.items()} | candidates._numbers(compact)
    given = pytorch._block_mask(problem, small, "cpu")
    visible = problem.callables["mask_mod"](0, 0, *np.ogrid[:4096, :4096])
    blocks = torch.from_numpy(visible.reshape(32, 128, 32, 128).sum((1, 3)))
    full = flex.BlockMask.from_kv_blocks(given.full_kv_num_blocks, given.full_kv_indices).to_dense()
    assert torch.equal(given.to_dense()[0, 0] == 1, blocks > 0) and torch.equal(full[0, 0] == 1, blocks == 128**2)
    assert compact.flops / problem.flops == pytest.approx(visible.mean(), rel=0.05)


@pytest.mark.parametrize("kind", ["mask", "score"])
def test_a_graph_becomes_the_function_that_was_traced(kind):
    shape, refused = (2, 2, 64, 64), []
    scores = torch.randn(shape, generator=torch.Generator().manual_seed(0)) if kind == "score" else None
    for name, function in (user_functions.masks if kind == "mask" else user_functions.score_mods)(torch).items():
        try:
            rebuilt = as_pytorch(*trace(function, kind))
        except Unsupported:
            refused.append(name)
        else:
            torch.testing.assert_close(*(user_functions.on_grid(f, shape, scores, torch) for f in (rebuilt, function)))
    assert refused == ["top_tiles" if kind == "mask" else "rope"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_compiled_flexattention_computes_each_case(name):
    sizes = {"batch": 1, "heads": 2, "seqlen_q": 400, "seqlen_k": 400}
    assert error_ratio(PEERS["flex"], **sizes, **functions.cases(2, 400)[name], block_mask=True) <= 1


def test_each_pass_is_reported_against_the_goal(capsys):
    times = 1.5, 1.2, 1.5, 1.6
    cells = [
        replace(cell(problem, flashgen=1, flex=ms), density=0.25, model=name)
        for (problem, name), ms in zip(SUITE.items(), times, strict=False)
    ]
    report = Report("H100", 3000, {}, {"method": "median"}, cells)
    goals = [(t.figure, t.at_least, t.lowest, t.met) for t in report.targets() if "Flex" in t.figure]
    assert goals == [
        ("functions, forward: speed over Flex's", 1.4, 1.5, 2),
        ("functions, backward: speed over Flex's", 1.4, 1.2, 1),
    ]
    assert cells[0].tflops("flashgen") == pytest.approx(cells[0].problem.flops / 4e9)
    assert report_from_json(json.loads(json.dumps(report.to_json()))) == report
    print_report(report)
    assert "25.0%" in capsys.readouterr().out


@pytest.mark.slow
def test_flashgen_is_timed_with_functions(tmp_path):
    (tmp_path / "mods.py").write_text(
        "import numpy as np\ntable, limit = np.arange(8, dtype=np.float32), 3\n"
        "def score(score, b, h, q, k): return score + table[q - k] * 0.1\n"
        "def mask(b, h, q, k): return q - k < limit\n"
    )
    mods = "--score-mod", f"{tmp_path}/mods.py:score", "--mask-mod", f"{tmp_path}/mods.py:mask"
    for options in [], ["--backward", "--block-mask"]:
        (found,) = json.loads(bench(*SMALL, "--seqlen", "8", *mods, *options, "--peers", "fa2", "--json"))["cells"]
        assert [entry["status"] for entry in found["entries"].values()] == ["ok", "refused"]
        assert found["density"] == pytest.approx(21 / 36, abs=1e-3)


@pytest.mark.slow
def test_with_no_gpu_it_counts_each_cases_instructions(capsys):
    assert cli.run(["bench", "--suite", "flex", "--device", "emu:h100", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert not found["measured"] and [count["case"] for count in found["counts"]] == NAMES * 2
    assert all(6 < count["per_score"] < 20 for count in found["counts"])
