"""A strict process: a recorded program compiles nothing, and an error's command builds what is missing."""

import dataclasses
import os
import random
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import flashgen as api
from flashgen.cache import store
from flashgen.cache.problem_files import ListedProblem
from flashgen.errors import ArgumentError, CacheError
from flashgen.problem import Problem
from flashgen.runtime import problem_log
from flashgen.runtime.selection import look_up
from tests.cache.records import GPU
from tests.runtime.exact import BF16, FP8, assert_close, batched, normal
from tests.standin import on_standin

DOCUMENTS, GAINS = np.arange(4096) // 9, np.array([1, 0.5, 2, 1], np.float32)
TYPES = {"fp16": np.float16, "bf16": BF16, "fp32": np.float32, "tf32": np.float32, "fp8": FP8}


def earlier_document(b, h, q_idx, kv_idx):
    return DOCUMENTS[q_idx] >= DOCUMENTS[kv_idx]


def gained(score, b, h, q_idx, kv_idx):
    return score * GAINS[h] - 0.125


@pytest.fixture(autouse=True)
def _unverified(monkeypatch):
    monkeypatch.setenv("FLASHGEN_VERIFY", "0")


@pytest.fixture
def strict(flashgen, tmp_path, monkeypatch):
    """An empty cache whose name is relative, and needs quoting."""
    monkeypatch.setenv("FLASHGEN_CACHE", f'../{tmp_path.name}/it\'s a $cache; "é"')
    monkeypatch.setenv("FLASHGEN_STRICT", "1")


def command_of(action):
    with pytest.raises(CacheError, match="FLASHGEN_STRICT is set") as caught:
        action()
    return re.search("`(flashgen .*)`", str(caught.value))[1]


def in_a_shell(command):
    """From another folder, with none of the process's settings but FLASHGEN_STRICT."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("FLASHGEN_")}
    variables |= {
        "PATH": sysconfig.get_path("scripts"),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "FLASHGEN_STRICT": "1",
    }
    result = subprocess.run(["/bin/sh", "-c", command], env=variables, cwd="/", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def succeed(flashgen, line):
    result = flashgen(line)
    assert result.status == 0, result.err
    return result


def call_of(problem):
    """Returns a call of the problem, on arrays whose columns are strided, so that it needs the copy kernels too."""
    p, batch = problem, problem.batch

    def rows(length, heads, dim, dtype):
        return normal(batch, length, heads, 2 * dim, dtype=TYPES[dtype])[..., ::2]

    q, dtypes = rows(p.seqlen_q, p.heads, p.head_dim, p.dtype), p.spec.dtypes
    k, v = (rows(p.seqlen_k, p.kv_heads, dim, dtypes.kv) for dim in (p.head_dim, p.value_dim))
    v = k[..., : p.value_dim] if p.shared_kv else v
    out, lse = rows(p.seqlen_q, p.heads, p.value_dim, dtypes.out), np.full((batch, p.heads, p.seqlen_q), 3, np.float32)
    mask = normal(p.seqlen_q if p.dense_mask else 1, p.seqlen_k, dtype=np.float32)
    names = "causal", "window", "softcap", "out_dtype", "batch_invariant", "dropout", "bias_grad", "captured_grad"
    options = {name: getattr(p, name) for name in names} | dict(p.callables)
    options |= {"precision": p.dtype == "tf32" and "tf32", "seed": p.dropout and 7}
    options = {name: value for name, value in options.items() if value}
    given = {"alibi_slopes": p.alibi and GAINS, "sinks": p.sinks and GAINS}
    options |= {name: value for name, value in given.items() if value is not False}
    options |= {"mask": mask > 0 if p.mask == "bool" else mask} if p.mask else {}
    if p.block_mask:
        options["block_mask"] = api.BlockMask([[[1]]], [[[[0]]]], seq_lengths=(p.seqlen_q, p.seqlen_k))
    if p.page_size:
        options["block_table"] = np.arange(batch)[:, None]
    if p.varlen:
        offsets = [np.arange(batch + 1) * length for length in (p.seqlen_q, p.seqlen_k)]
        q, out, lse = q.reshape(-1, *q.shape[2:]), out.reshape(-1, *out.shape[2:]), np.concatenate(lse, 1)
        k, v = (x if p.page_size else x.reshape(-1, *x.shape[2:]) for x in (k, v))
        options |= dict(zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, strict=True))
    if p.backward:
        return lambda: api.attention_backward(out, q, k, v, out, lse, **options).dq
    function = api.attention_varlen if p.varlen else api.attention_with_kvcache if p.kvcache else api.attention
    return lambda: function(q, k, v, **options)


def sample_class(seed):
    draw = random.Random(seed)
    choices = {
        "kv_heads": [1, 2],
        "head_dim": [13, 32],
        "value_dim": [8],
        "dtype": ["bf16", "fp32", "tf32", "fp8"],
        "causal": [True, "top_left"],
        "window": [(5, 0), (-1, 3)],
        "softcap": [30.0],
        "mask": ["bool", "bias"],
        "page_size": [16],
        "score_mod": [gained],
        "mask_mod": [earlier_document],
        "dropout": [0.25],
        "kv_dtype": ["fp8"],
        "out_dtype": ["fp32"],
    }
    flags = (
        "alibi sinks varlen kvcache backward block_mask dense_mask bias_grad captured_grad shared_kv batch_invariant"
    )
    choices |= {flag: [True] for flag in flags.split()}
    problem = Problem(batch=2, heads=4, seqlen_q=3, seqlen_k=16, head_dim=16)
    for name in draw.sample([*choices] * 2, 14):
        try:
            problem = dataclasses.replace(problem, **{name: draw.choice(choices[name])})
        except ArgumentError:  # it does not combine with an earlier one
            continue
    return problem, draw.choice(["a100", "rtx4090", "h100", "b200"])


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed != 7)) for seed in range(16)])
def test_the_errors_command_builds_all_that_the_call_needs(strict, monkeypatch, seed):
    problem, gpu = sample_class(seed)
    monkeypatch.setenv("FLASHGEN_DEVICE", f"emu:{gpu}")
    call = call_of(problem)
    command = command_of(call)
    in_a_shell(command)
    result = call().astype(np.float32)
    assert np.isfinite(result).all() and result.any(), command


@pytest.mark.slow
def test_so_it_does_for_helpers_pins_an_edit_and_a_skipped_family(strict, flashgen, monkeypatch):
    problem, out = Problem(heads=1, seqlen_q=8, head_dim=64), normal(1, 2, 1, 8)

    def load(**options):
        return api.load(problem, device="emu:h100", **options)

    def after_its_command(action):
        in_a_shell(command_of(action))
        return action()

    assert (after_its_command(lambda: api.merge_states([out], [np.zeros((1, 1, 2), np.float32)]))[0] == out).all()
    lists = after_its_command(lambda: api.block_mask(earlier_document, None, None, 9, 18, block_size=9))
    assert lists.full_kv_num_blocks.item() == 1
    assert after_its_command(load).config["family"] == "wgmma"
    monkeypatch.setenv("FLASHGEN_SKIP_FAMILIES", "wgmma")
    assert after_its_command(lambda: load(config={"block_n": 32, "block_m": 64})).config["family"] == "mma"
    monkeypatch.delenv("FLASHGEN_SKIP_FAMILIES")
    kernel = after_its_command(lambda: load(config={"family": "simt"}))
    Path("my kernel.cu").write_text(kernel.source + "// edited\n")
    assert after_its_command(lambda: load(source="my kernel.cu")).source.endswith("// edited\n")


@on_standin(sms=7)
def test_the_command_names_a_gpu_that_is_not_emulated_by_its_device(tmp_path):
    problem, cache = Problem(heads=1, seqlen_q=8, head_dim=16), store.Cache(tmp_path, strict=True)
    words = shlex.split(command_of(lambda: api.load(problem, device="cuda:1", cache=cache)))
    assert words[-4:] == ["--device", "cuda:1", "--cache", str(tmp_path)]


def serve(length):
    """Appends, decodes from a view with int64 lengths, and merges."""
    q, (k, v), rows = normal(1, 1, 2, 16), np.zeros((2, 1, length, 2, 32), np.float16)[..., ::2], normal(3, 2, 16)
    api.append_kv(k, v, rows, rows, [0, 1, 2])
    part = api.attention_with_kvcache(q, k, v, cache_seqlens=np.array([length]), return_lse=True)
    assert_close(api.merge_states([part[0]], [part[1]]), batched(q, k, v))


def train(length):
    """Uses autograd and torch.compile, and builds a block mask that it uses and one that it does not."""
    import torch

    q = torch.from_numpy(normal(1, length, 2, 16)).requires_grad_()
    api.block_mask(lambda b, h, i, j: i % 2 == j % 2, None, None, length, length)
    with torch.autocast("cpu", torch.float16):
        api.attention(q, q, q, block_mask=api.block_mask(earlier_document, None, None, length, length)).sum().backward()
    assert q.grad.isfinite().all() and q.grad.any()
    compiled = torch.compile(lambda x: api.attention(x, x, x, causal=True), backend="eager", fullgraph=True)
    assert torch.equal(compiled(q.detach())[:, 0], q[:, 0])


@pytest.mark.parametrize(
    ("program", "command"),
    [
        (serve, "cache build"),
        pytest.param(serve, "tune --trials 1", marks=pytest.mark.slow),
        pytest.param(train, "cache build", marks=pytest.mark.slow),
        pytest.param(train, "tune --trials 1", marks=pytest.mark.slow),
    ],
)
def test_a_recorded_program_compiles_nothing_at_any_size(program, command, flashgen, passing_check, monkeypatch):
    monkeypatch.setattr(problem_log, "_logs", {})
    with monkeypatch.context() as recording:
        recording.setenv("FLASHGEN_RECORD", "calls.jsonl")
        for length in 10, 130:
            program(length)
        log = Path("calls.jsonl").read_text()
        succeed(flashgen, f"{command} --problems calls.jsonl --cache served")
        assert Path("calls.jsonl").read_text() == log
    monkeypatch.setenv("FLASHGEN_CACHE", os.path.realpath("served"))
    monkeypatch.setenv("FLASHGEN_STRICT", "1")
    monkeypatch.setattr(store, "compile_source", None)
    for length in 10, 40, 130, 300:
        program(length)


def test_a_problem_that_is_too_large_to_tune_is_built_all_the_same(flashgen, caches):
    bounds = Problem(batch=4096, heads=1, seqlen_q=1, seqlen_k=2**20, head_dim=16, kvcache=True)
    line = ListedProblem(bounds).to_line()
    assert "does not fit" in succeed(flashgen, f"tune --problems '{line}'").err
    assert look_up(bounds, GPU, store.Cache(caches[0].path, strict=True)).origin == "default"


def test_a_kernel_that_was_built_for_few_keys_splits_many(caches):
    short = Problem(heads=1, seqlen_q=1, seqlen_k=64, head_dim=16, kvcache=True)
    built = look_up(short, GPU, caches[0], {"block_n": 32, "splits": 1})
    found = look_up(dataclasses.replace(short, seqlen_k=2**16), GPU, store.Cache(caches[0].path, strict=True))
    assert found.binary.checksum == built.binary.checksum and found.variant.splits > 1
