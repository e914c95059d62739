"""`flashgen bench` from end to end: on the stand-in driver with doubles of the peers, and with no GPU."""

import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from flashgen import cli
from flashgen.bench import suite_for
from flashgen.gpus import GPUS
from tests.standin import environment

DOUBLES = Path(__file__).parent / "doubles"
NO_WARM_UP = Path(__file__).parent / "no_warm_up"
SMALL = "--heads", "4", "--kv-heads", "2", "--head-dim", "16", "--causal"


def bench(*arguments, first_on_path=DOUBLES, **machine):
    variables = {**environment(gpus=1, l2_bytes=1024, **machine), "FLASHGEN_VERIFY": "0"}
    variables["PYTHONPATH"] = os.pathsep.join([str(first_on_path), str(NO_WARM_UP), variables["PYTHONPATH"]])
    command = [sys.executable, "-m", "flashgen", "bench", *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_peer_is_timed_or_shown_as_what_it_is(tmp_path):
    report = json.loads(bench(*SMALL, "--seqlen", "6,4,5,7,9", "--json", "--plot", tmp_path / "plot.png"))
    crashed, right, refused, wrong, wrong_later = cells = report["cells"]
    assert [cell["entries"]["fa3"]["status"] for cell in cells] == ["crashed", "ok", "refused", "wrong", "wrong"]
    assert refused["entries"]["fa3"]["reason"] == "five is not served"
    assert "status 9" in crashed["entries"]["fa3"]["reason"]
    assert wrong["entries"]["fa3"]["time_ms"] is wrong_later["entries"]["fa3"]["time_ms"] is None

    for cell in cells:
        entries = cell["entries"]
        assert entries["fa2"]["time_ms"] == pytest.approx(0.5)
        assert (cell["best_peer"], cell["origin"]) == ("fa3" if cell is right else "fa2", "default")
        assert cell["ratio"] == pytest.approx(entries[cell["best_peer"]]["time_ms"] / entries["flashgen"]["time_ms"])
        assert {entries[name]["status"] for name in ("cudnn", "torch-flash", "efficient", "flex", "fa4")} == {"absent"}
        assert cell["clock_mhz"] == 1410
    assert report["ratios"]["fp16"]["compared"] == 5
    assert {"driver", "nvrtc", "fa2", "fa3"} <= report["versions"].keys()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_peer_that_leaves_the_driver_with_an_error_costs_only_its_entry_even_on_an_exclusive_gpu():
    (cell,) = json.loads(bench(*SMALL, "--seqlen", "10", "--peers", "fa2,fa3", "--json", exclusive=True))["cells"]
    assert [entry["status"] for entry in cell["entries"].values()] == ["ok", "ok", "crashed"]
    assert "CUDA_ERROR_UNKNOWN" in cell["entries"]["fa3"]["reason"] and cell["ratio"]


@pytest.mark.slow
def test_a_crash_in_the_comparison_costs_only_that_peer_and_one_that_keeps_crashing_is_dropped():
    cells = json.loads(bench(*SMALL, "--batch", "1,2", "--seqlen", "8,6", "--peers", "fa2,fa3", "--json"))["cells"]
    assert [cell["entries"]["fa3"]["status"] for cell in cells] == ["crashed"] * 3 + ["skipped"]
    assert [cell["best_peer"] for cell in cells] == ["fa2"] * 4


def test_gradients_are_checked_and_timed_without_the_forward_pass():
    report = json.loads(bench(*SMALL, "--seqlen", "3", "--backward", "--deterministic", "--peers", "fa2,fa3", "--json"))
    (cell,) = report["cells"]
    assert [entry["status"] for entry in cell["entries"].values()] == ["ok", "ok", "wrong"]
    assert cell["entries"]["fa2"]["time_ms"] == pytest.approx(2) and report["deterministic"]
    assert cell["entries"]["fa2"]["tflops"] == pytest.approx(2.5 * 4 * 4 * 6 * 16 / 2e9)
    assert list(report["ratios"]) == ["fp16 backward"] and not report["targets"]


def test_paged_decoding_is_checked_and_given_in_bytes():
    paged = "--kvcache", "--seqlen-k", "12", "--page-size", "4", "--batch", "2"
    report = json.loads(bench(*SMALL, *paged, "--peers", "fa2", "--json"))
    (cell,) = report["cells"]
    nbytes = 2 * 2 * 16 * (2 * 4 + 2 * 2 * 12)
    assert cell["entries"]["fa2"]["gb_per_s"] == pytest.approx(nbytes / 0.5e6)
    assert cell["bandwidth_share"] == pytest.approx(cell["entries"]["flashgen"]["gb_per_s"] / report["dram_gb_per_s"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "features",
    [
        "--window 3 --softcap 2 --alibi --sinks --mask bias --value-dim 8",
        "--dtype fp8",
        "--varlen --page-size none,2",
        "--kvcache --seqlen-k 9 --sinks",
        "--kvcache --seqlen-k 9 --page-size 2 --value-dim 8 --shared-kv --out-dtype fp32",
        "--varlen --page-size 2 --kv-dtype fp8 --batch-invariant",
        "--backward --window 3 --softcap 2 --alibi --sinks --mask bias --value-dim 11",
        "--backward --varlen",
        "--dropout 0.1 --mask bool --dense-mask",
        "--backward --dropout 0.1 --mask bias --dense-mask --bias-grad --alibi --alibi-grad",
    ],
)
def test_flashgen_is_timed_with_each_feature(features):
    sizes = "--batch", "2", "--seqlen", "8"
    report = json.loads(bench(*SMALL, *sizes, *features.split(), "--peers", "none", "--json", gpu="h100"))
    assert {cell["entries"]["flashgen"]["status"] for cell in report["cells"]} == {"ok"}


def test_without_pytorch_flashgen_is_timed_alone(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(\"No module named 'torch'\")")
    # Rows of this head dim are not aligned, so the timed span has copies in it.
    table = bench("--heads", "1", "--seqlen", "4", "--head-dim", "11", first_on_path=tmp_path)
    assert float(table.partition("mma (default)")[2].split()[0]) > 0
    assert "A100" in table and "There is no ratio" in table and "cudnn absent: No module named 'torch'" in table


@pytest.mark.slow
def test_with_no_gpu_it_counts_instructions_and_says_so(capsys):
    assert cli.run(["bench", "--device", "emu:h100", "--suite", "standard"]) == 0
    table, notes = capsys.readouterr()
    assert "nothing is timed" in notes and "no speed" in table and "quoted" in table and "TFLOP" not in table
    assert cli.run(["bench", "--device", "emu:h100", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["measured"] is False
    assert [count["config"]["family"] for count in found["counts"]] == ["wgmma"] * 4 + ["mma"] * 2
    assert all(4 < count["per_score"] < 20 and f"{count['per_score']:.2f}" in table for count in found["counts"])
    assert cli.run(["bench", "--device", "emu:h100", "--suite", "video", "--json"]) == 0
    both = json.loads(capsys.readouterr().out)["counts"]
    assert both[:6] == found["counts"] and [count["backward"] for count in both[6:]] == [True] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--peers", "fa5"], "list some of cudnn"),
        (["--suite", "standard", "--deterministic"], "add --backward"),
        (["--suite", "decode", "--backward"], "no problem of the decode suite"),
        (["--plot", "plot.txt"], ".png"),
        (["--plot", "no/such/plot.png"], "no folder"),
        (["--suite", "standard", "--head-dim", "7"], "no problem of the standard suite"),
        (["--suite", "models", "--dtype", "fp8", "--device", "emu:a100"], "sm_80 has no FP8"),
    ],
)
def test_bad_options_are_refused_before_any_work(arguments, message, capsys):
    assert cli.run(["bench", "--device", "emu:h100", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_standard_suite():
    *suite, fp32 = suite_for("standard", GPUS["h100"]).problems
    assert len(set(suite)) == 44
    assert {(problem.batch * problem.seqlen_q, problem.dtype) for problem in suite} == {(16384, "bf16")}
    assert {problem.heads * problem.head_dim for problem in suite[:36]} == {2048}
    assert str(fp32) == "batch 16, heads 12, length 64, head dim 64, fp32"
    assert next(iter(suite_for("standard", GPUS["t4"]).problems)).dtype == "fp16"


def test_backward_turns_a_suite_into_its_gradients():
    forward, backward = (suite_for("models", GPUS["h100"], backward=way).problems for way in (False, True))
    assert list(backward) == [replace(problem, backward=True) for problem in forward if problem.dtype != "fp8"]


def test_the_video_suite():
    problems = suite_for("video", GPUS["h100"]).problems
    found = [(p.seqlen_q, p.head_dim, p.seqlen_k == p.seqlen_q or p.seqlen_k, p.backward) for p in problems]
    assert found == list(itertools.product((32768, 75600, 102400), (72, 128), (True, 512), (False, True)))
    assert list(suite_for("video", GPUS["h100"], backward=True).problems) == list(problems)[1::2]


@pytest.mark.parametrize("name", ["decode", "models"])
def test_a_suite_leaves_out_only_what_a_gpu_cannot_run(name):
    whole, small = suite_for(name, GPUS["h100"]), suite_for(name, replace(GPUS["t4"], memory_bytes=2**33))
    assert not whole.left_out and len(small.problems) + len(small.left_out) == len(whole.problems)
    assert small.left_out and all(problem.dtype == "fp8" or problem.nbytes > 2**31 for problem in small.left_out)
    assert {problem.kvcache for problem in whole.problems} == {name == "decode"}


def test_each_masked_or_fp8_layer_has_its_twin():
    problems = suite_for("models", GPUS["h100"]).problems
    assert {replace(problem, mask=None, dtype="bf16") for problem in problems} < problems.keys()


@pytest.mark.slow
def test_for_blackwell_it_counts_the_softmax_warps_beside_flash_attn_4(capsys):
    assert cli.run(["bench", "--device", "emu:b200", "--suite", "video", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert "softmax warps alone" in found["about"]
    assert [count["target"] for count in found["counts"]] == [*["sm_100a"] * 3, "sm_103a", "sm_100a"]
    assert all(2 < count["per_score"] <= min(count["quoted"].values()) for count in found["counts"])
