"""Spellings, and what a mistake gets."""

import pytest

from flashgen.cli import parsing
from flashgen.cli.options import ProblemOptions
from flashgen.gpus import GPUS
from flashgen.problem import Problem
from tests.cache.records import GPU


@pytest.mark.parametrize(("text", "size"), [("8k", 8192), ("8K", 8192), ("1.5k", 1536), ("1m", 2**20), ("4_096", 4096)])
def test_sizes(text, size):
    assert parsing.size("--seqlen", text) == size


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("90s", 90), ("5m", 300), ("5 min", 300), ("1.5H", 5400)])
def test_times(text, seconds):
    assert parsing.seconds("--budget", text) == seconds


def test_lists_multiply_without_repeats():
    problems = ProblemOptions(seqlen="1k, 1024,2k,", dtype="BF16,bfloat16,half").problems(GPU)
    found = [(problem.seqlen_q, problem.dtype) for problem in problems]
    assert found == [(1024, "bf16"), (1024, "fp16"), (2048, "bf16"), (2048, "fp16")]


def test_only_a_bare_command_takes_the_common_shape():
    common = {"heads": 32, "kv_heads": 8, "seqlen_q": 4096, "head_dim": 128, "causal": True}
    assert ProblemOptions().problems(GPU) == [Problem(**common, dtype="bf16")]
    assert ProblemOptions().problems(GPUS["t4"]) == [Problem(**common, dtype="fp16")]
    assert ProblemOptions(backward=True).problems(GPU) == [Problem(**common, dtype="bf16", backward=True)]
    assert ProblemOptions(heads="4", seqlen="9").problems(GPU) == [Problem(heads=4, seqlen_q=9, head_dim=128)]
    assert ProblemOptions(top_left=True).problems(GPU)[0].causal == "top_left"


@pytest.mark.parametrize(
    ("text", "window"),
    [
        ("4k", (4095, 0)),
        ("1", (0, 0)),
        ("64:64", (64, 64)),
        ("1k : 0", (1024, 0)),
        ("-1:8", (-1, 8)),
        ("8:", (8, -1)),
        ("None", None),
    ],
)
def test_windows(text, window):
    assert parsing.window("--window", text) == window


def test_every_field_of_a_problem_has_an_option(flashgen):
    line = "tune --dry-run --json --batch 2 --heads 4 --kv-heads 2 --head-dim 576 --value-dim 512 --dtype e4m3"
    (paged,) = flashgen(f"{line} --causal --window 128 --softcap 50 --alibi --sinks --kvcache --page-size 16").json
    assert paged == {
        **{"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 1, "seqlen_k": 4096, "head_dim": 576, "value_dim": 512},
        **{"dtype": "fp8", "causal": True, "window": [127, 0], "softcap": 50, "alibi": True, "sinks": True},
        **{"mask": None, "varlen": False, "kvcache": True, "page_size": 16, "backward": False},
        **{"kv_dtype": None, "out_dtype": None, "shared_kv": False, "batch_invariant": False},
        **{"score_mod": None, "mask_mod": None, "block_mask": False, "dense_mask": False, "dropout": 0},
        **{"bias_grad": False, "alibi_grad": False},
    }
    serving = {"kv_dtype": "fp8", "out_dtype": "fp32", "shared_kv": True, "batch_invariant": True}
    (found,) = flashgen("tune --dry-run --json --kv-dtype fp8 --out-dtype fp32 --shared-kv --batch-invariant").json
    assert serving.items() <= found.items()
    assert flashgen(f"{line} --varlen").json[0]["varlen"] is True
    found = [(p["window"], p["mask"]) for p in flashgen(f"{line} --window -1:3,none --mask Bool,bias").json]
    assert found == [([-1, 3], "bool"), ([-1, 3], "bias"), (None, "bool"), (None, "bias")]


def test_a_filter_reads_a_window_as_a_problem_does():
    problem = Problem(heads=1, seqlen_q=64, head_dim=16, causal=True, window=(15, None))
    admitted = [ProblemOptions(window=text).admits(problem) for text in ("16", "15:15", "17", "none")]
    assert admitted == [True, True, False, False]


ELEVEN = ",".join(map(str, range(1, 12)))
MISTAKES = {
    "tune --seqlen -5": "whole number of 1 or more",
    "tune --seqlen 0": "whole number of 1 or more",
    "tune --seqlen 1.5": "whole number",
    "tune --seqlen nan": "such as 64 or 8k",
    "tune --seqlen ''": "whole number",
    "tune --seqlen 4,096": "write 4096",
    "tune --seqlen 99999999999999999999999": "must be from",
    "tune --batch 1m --seqlen 1m": "smaller batch",
    "tune --seqlen 1k,16m": "GiB",
    f"tune --batch {ELEVEN} --heads {ELEVEN} --seqlen {ELEVEN}": "1331 problems, and the limit is 1000",
    "tune --heads 32 --kv-heads 5": "do not divide",
    "tune --head-dim 577": "from 1 to 576",
    "tune --head-dim 576": "value_dim (by default the head dim)",
    "tune --window 0": "LEFT:RIGHT",
    "tune --window 1:2:3": "LEFT:RIGHT",
    "tune --window -2:0": "LEFT:RIGHT",
    "tune --softcap -1": "positive and finite",
    "tune --softcap high": "must be a number",
    "tune --mask yes": "bool, bias or none",
    "tune --page-size 16": "with kvcache or varlen",
    "tune --varlen --kvcache": "two kinds of call",
    "tune --varlen --mask bool": "does not combine",
    "tune --backward --kvcache": "a KV cache has no backward pass",
    "inspect --backward --dtype fp8": "train in bf16",
    "verify --backward --head-dim 576 --value-dim 64": "the most is 512",
    "tune --tensor-parallel 2": "add --model",
    "tune --model config.json --tensor-parallel 0": "--tensor-parallel",
    "tune --model config.json": "cannot read config.json",
    "tune --dtype int8": "use fp16",
    "tune --trials 0": "1 or more",
    "tune --trials many": "flashgen tune --help",
    "tune --budget soon": "90s, 5m or 1h",
    "tune --budget 0": "90s, 5m or 1h",
    "tune --device tpu": "use cuda, cuda:N, or emu:NAME",
    "tune --seqlem 8k": "--seqlen",
    "tune --seqlen": "requires an argument",
    "tune 8k": "flashgen tune --help",
    "tuna": "flashgen --help",
    "cache": "flashgen cache --help",
    "inspect --emit exe": "cuda",
    "inspect --emit cubin --json": "-o FILE",
    "inspect --seqlen 1k,2k": "one value",
    "inspect --set block_m": "knob=value",
    "inspect --set colour=red": "its knobs are",
    "inspect --set block_m=65": "use one of",
    "inspect --set family=fast": "no kernel family",
    "inspect --set family=mma --dtype fp32": "true fp32",
    "inspect --set block_n=128 --set stages=4 --head-dim 256": "shared memory",
    "inspect --head-dim 16 --set family=simt --cache elsewhere -o missing/kernel.cu": "writable folder",
    "verify --all --set block_m=64": "leave out",
    "list --device emu:h1000": "not known",
    "doctor --device gpu0": "not known",
    "doctor --report missing/report.json": "writable folder",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_line_with_the_remedy(flashgen, caches, line):
    status, out, err = flashgen(line)
    assert status in (1, 2) and out == ""
    assert err.startswith("error: ") and err.count("\n") == 1 and MISTAKES[line] in err
    assert not caches[0].path.exists()


@pytest.mark.parametrize(("value", "status", "words"), [("1", 1, "no built kernel"), ("maybe", 2, "1 or 0")])
def test_strict_mode_explains_itself(flashgen, monkeypatch, value, status, words):
    monkeypatch.setenv("FLASHGEN_STRICT", value)
    result = flashgen("inspect")
    assert result.status == status and words in result.err
