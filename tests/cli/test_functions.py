"""The options that name a user's function, and the records that carry its graph."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from flashgen import checking
from flashgen.problem import Problem
from tests.cache.records import only, winner
from tests.export.test_edit_reference import write

SIZES = "--heads 2 --seqlen 40 --head-dim 16"
BOTH = "--score-mod mine.py:biased --mask-mod mine.py:document"
MMA = "--set family=mma,block_m=32,block_n=32"
MINE = """
import numpy as np

print("loaded")
table, ids, width = np.linspace(-1, 1, 9, dtype=np.float32), np.arange(40) // 9, 3

def biased(score, b, h, q_idx, kv_idx):
    return score * 0.7 + table[q_idx - kv_idx]

def document(b, h, q_idx, kv_idx):
    return ids[q_idx] == ids[kv_idx]

def branches(b, h, q_idx, kv_idx):
    return True if q_idx > 0 else False

def sigmoid(scores, v):
    return 1 / (1 + np.exp(-scores)) @ v
"""


@pytest.fixture
def mine(flashgen):
    Path("mine.py").write_text(MINE)


def problem_of(flashgen, options):
    (row,) = flashgen(f"tune --dry-run --json {SIZES} {options}").json
    return Problem(**row)


def test_a_dry_run_prints_what_a_problem_takes_and_runs_the_file_once(flashgen, mine):
    switches = "--mask bias --dense-mask --block-mask --alibi --backward --bias-grad --alibi-grad --captured-grad"
    result = flashgen(f"tune --dry-run --json {SIZES} {BOTH} {switches} --dropout 0.1,0")
    first, second = (Problem(**row) for row in result.json)
    assert result.err.count("loaded") == 1 and str(Path.cwd()) not in sys.path
    assert (first.dropout, second.dropout) == (0.1, 0) and first.examples["score_scalar0"] == 0.7
    assert first.dense_mask and first.block_mask and first.bias_grad and first.alibi_grad and first.captured_grad


def test_a_record_serves_every_command_once_the_users_file_is_gone(flashgen, mine, caches, monkeypatch):
    problem = problem_of(flashgen, f"{BOTH} --dropout 0.1")
    caches[0].store_winner(winner(problem))
    caches[0].store_winner(winner())
    assert [len(flashgen(f"list --json {given}").json) for given in ("", BOTH, "--mask-mod none")] == [2, 1, 1]
    Path("mine.py").unlink()

    digests = f"--score-mod {problem.score_mod.digest} --mask-mod {problem.mask_mod.digest}"
    assert f"score_mod {problem.score_mod.digest}" in flashgen("list").out
    assert len(flashgen(f"cache build --json {digests}").json) == 1
    assert flashgen("report").status == 0 and "counting skipped tiles" in Path("report.html").read_text()
    shown = flashgen(f"inspect --json {SIZES} {digests} --dropout 0.1").json
    assert shown["origin"] == "measured" and Problem(**shown["problem"]) == problem
    assert "p.score_scalar0" in shown["cuda"]

    assert flashgen("cache export all.zip").status == flashgen("cache import all.zip --cache other").status == 0
    (row,) = flashgen(f"list --json --cache other {digests}").json
    assert Problem(**row["problem"]).examples == problem.examples

    monkeypatch.setattr(checking, "verify", lambda *given, **options: checking.Verdict(True, "full", "emulator"))
    Path("k.cu").write_text(shown["cuda"] + "// edited\n")
    (checked,) = flashgen("verify --json --source k.cu --cache other").json
    assert Problem(**checked["problem"]).mask_mod == problem.mask_mod
    assert "--score-mod FILE.py:NAME" in flashgen("verify --source k.cu --cache empty").err
    assert "is a kernel for" in flashgen("verify --source k.cu --score-mod none").err


@pytest.mark.parametrize(
    ("fields", "format"),
    [({}, 1), ({"backward": True}, 1), ({"dropout": 0.1}, 2), ({"backward": True, "head_dim": 320}, 2)],
)
def test_a_record_that_the_first_release_cannot_use_has_a_newer_format(caches, fields, format):
    """That release skips a newer record with a warning. It would refuse a whole bundle for one that it cannot read."""
    problem = Problem(**{"heads": 2, "seqlen_q": 40, "head_dim": 16} | fields)
    caches[0].store_winner(replace(winner(), problem=problem))
    assert json.loads(only(caches[0].path, "*.json").read_text())["format"] == format
    assert [record.problem for _, record in caches[0].winners("*/*")] == [problem]


def test_a_record_with_a_damaged_graph_is_skipped(flashgen, mine, caches):
    caches[0].store_winner(winner(problem_of(flashgen, BOTH)))
    path = only(caches[0].path, "*.json")
    path.write_text(path.read_text().replace("<score_array0>", "<score_array0]; trap(>"))
    result = flashgen("list --json")
    assert result.json == [] and "is damaged" in result.err


BAD = {
    "mine.py": "as FILE.py:NAME",
    "mine.py:": "as FILE.py:NAME",
    "absent.py:f": "cannot read absent.py (No such file",
    ".:f": "cannot read . (Is a directory",
    "mine.py:absent": "defines no absent: use one of biased, document",
    "mine.py:width": "name a function",
    "mine.py:biased": "b, h, q_idx, kv_idx",
    "mine.py:branches": 'mine.py", line 14',
    "syntax.py:f": "syntax.py:2 is not valid Python",
    "binary.py:f": "is not valid Python",
    "raises.py:f": "raises.py:1 raised ModuleNotFoundError",
    "exits.py:f": "exits.py:1 exits",
    "0123456789ab": "no record in",
}


@pytest.mark.parametrize("text", BAD)
def test_a_bad_file_or_name_gets_one_clear_error(flashgen, mine, text):
    files = {
        "syntax": b"x = 1\ndef f(:",
        "binary": b"\x7fELF\0\xff",
        "raises": b"import absent",
        "exits": b"raise SystemExit",
    }
    for name, data in files.items():
        Path(f"{name}.py").write_bytes(data)
    result = flashgen(f"tune --dry-run --mask-mod {text}")
    assert result.status == 2 and not result.out and BAD[text] in result.err.splitlines()[-1]


def test_an_edit_that_changes_the_mathematics_is_verified_and_exported_with_its_reference(flashgen, mine):
    write()
    refused = flashgen("verify --source k.cu")
    assert refused.status == 1 and "--reference" in refused.err
    assert flashgen("verify --json --source k.cu --reference mine.py:sigmoid").json[0]["passed"]
    assert flashgen("export --name edit -o out --source k.cu --reference mine.py:sigmoid").status == 0
    refused = flashgen("export --name other -o out --source k.cu")
    assert refused.status == 1 and "--reference" in refused.err and not Path("out/other.h").exists()
    assert "--source FILE.cu" in flashgen("verify --reference mine.py:sigmoid").err


def test_each_file_imports_its_own_neighbours_and_may_come_from_windows(flashgen):
    for folder, width in ("a", 7), ("b", 9):
        Path(folder).mkdir()
        Path(folder, "widths.py").write_text(f"WIDTH = {width}")
        text = "from widths import WIDTH\r\nf = lambda *x: x[-1] < WIDTH\r\ng = lambda *x: x[-1] * WIDTH\r\n"
        Path(folder, "mine.py").write_bytes(text.encode("utf-8-sig"))
    problem = problem_of(flashgen, "--mask-mod a/mine.py:f --score-mod b/mine.py:g")
    assert problem.examples == {"mask_scalar0": 7, "score_scalar0": 9}
