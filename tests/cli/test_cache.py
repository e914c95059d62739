"""`flashgen cache export`, `import` and `prune`."""

import dataclasses
import os
import subprocess
import sys

import pytest

from flashgen.cache import Cache
from flashgen.checking import Verdict
from flashgen.compiler import Binary
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.kernels.copy import COPY_NAME, copy_source
from flashgen.problem import Problem
from tests.cache.records import GPU, fill, only, snapshot, truncate, winner
from tests.standin import environment

# Every Python process of the image starts with this, the one that checks kernels too. Modes do not bind root.
READ_ONLY_WITH_NO_COMPILER = """
import errno, os, sys

def refuse_writes(event, details):
    writes = event == "os.mkdir" or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and details[0] != os.devnull and not isinstance(details[0], int):  # a pipe is opened by its number
        raise OSError(errno.EROFS, "Read-only file system")

sys.dont_write_bytecode = True
sys.addaudithook(refuse_writes)
sys.addaudithook(lambda event, details: event == "ctypes.dlsym" and details[1] == "nvrtcCreateProgram" and os._exit(99))
"""
DECODE = """
import numpy as np, flashgen
q, new = np.zeros((1, 1, 1, 16), np.float16), np.full((1, 1, 1, 16), 4, np.float16)
k_cache, v_cache = np.zeros((2, 1, 32, 1, 16), np.float16)
out = flashgen.attention_with_kvcache(q, k_cache, v_cache, k=new, v=new, cache_seqlens=np.array([3], np.int32))
assert (out == 1).all() and (v_cache[0, 3] == 4).all()
"""
TRAIN = """
import numpy as np, flashgen
ones = np.ones((1, 32, 1, 16), np.float16)
out, lse = flashgen.attention(0 * ones, ones, ones, return_lse=True)
assert np.allclose(flashgen.attention_backward(ones, 0 * ones, ones, ones, out, lse).dv, 1, atol=2e-3)
"""
FORWARD = Problem(heads=1, seqlen_q=32, head_dim=16)
PROBLEMS = {
    DECODE: [dataclasses.replace(FORWARD, seqlen_q=1, kvcache=True)],
    TRAIN: [FORWARD, dataclasses.replace(FORWARD, backward=True)],
}


@pytest.fixture
def image(flashgen, caches, tmp_path):
    """Builds a bundle with no GPU, imports it into an empty cache, and runs a script there on the stand-in GPU."""

    def run(script, checked_on):
        for problem in PROBLEMS[script]:
            variant = variants(problem, GPU)[0]
            verdict = dataclasses.asdict(Verdict(True, "full", checked_on))
            caches[0].store_check(caches[0].build_kernel(variant), GPU, checked_on, verdict)
            caches[0].store_winner(dataclasses.replace(winner(check=verdict), problem=problem, config=variant.config))
        caches[0].store_check(caches[0].build(copy_source(), GPU.target, COPY_NAME), GPU, checked_on, verdict)
        for line in ("cache build", "cache prune --kernels", "cache export b.zip", "cache import b.zip --cache image"):
            assert flashgen(line).status == 0
        (tmp_path / "sitecustomize.py").write_text(READ_ONLY_WITH_NO_COMPILER)
        variables = environment() | {"FLASHGEN_STRICT": "1", "FLASHGEN_CACHE": "image", "FLASHGEN_DEVICE": "cuda:0"}
        variables["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
        child = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
        return child.stderr

    return run


@pytest.mark.parametrize("script", PROBLEMS, ids=["decode", "train"])
def test_a_bundle_from_hardware_serves_a_strict_read_only_process_in_silence(image, script):
    assert image(script, "hardware") == ""


@pytest.mark.parametrize("script", [DECODE, pytest.param(TRAIN, marks=pytest.mark.slow)], ids=["decode", "train"])
def test_a_kernel_that_no_gpu_has_checked_is_checked_there_with_no_compile(image, script):
    said = image(script, "emulator")
    assert said.count("FlashgenWarning") == 1 and "cannot write to the cache" in said  # the verdict, that is


def test_export_and_import_say_what_they_did(flashgen, caches, tmp_path):
    assert "nothing to export" in flashgen("cache export b.zip").err
    assert "cannot read b.zip" in flashgen("cache import b.zip").err
    fill(caches[0])
    assert "cannot write missing/b.zip" in flashgen("cache export missing/b.zip").err
    caches[0].store_winner(winner(gpu=GPUS["t4"]))
    status, out, err = flashgen("cache export b.zip")
    assert (
        status == 0
        and "2 winners, 1 kernel, 1 verdict, 1 trial log, 0 problems\n" in out
        and "flashgen cache build" in err
    )
    Cache("other").store_winner(winner(time_ms=3.0))
    status, out, err = flashgen("cache import b.zip --cache other")
    assert status == 0 and out.startswith("winners     1 added, 1 kept\n") and "--replace" in err
    assert flashgen("cache import b.zip --cache other --replace --json").json["winners"] == {
        "present": 1,
        "replaced": 1,
    }
    assert "flashgen cache build" in err
    assert "no winner for NVIDIA H100" in flashgen("cache import b.zip --cache other --device emu:h100").err
    truncate(tmp_path / "b.zip")
    status, _, err = flashgen("cache import b.zip --cache third")
    assert (status, len(err.splitlines())) == (1, 1) and not (tmp_path / "third").exists()


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))


def removed(flashgen, cache, options=""):
    before = snapshot(cache.path)
    planned = flashgen(f"cache prune {options} --dry-run --json").json
    assert snapshot(cache.path) == before
    status, out, _ = flashgen(f"cache prune {options}")
    gone = before.keys() - snapshot(cache.path).keys()
    assert status == 0 and set(out.splitlines()) == {f"Removed {name}" for name in gone}
    assert {row["path"] for row in planned} == {str(cache.path / name) for name in gone}
    return sorted(name.rpartition(".")[2] for name in gone)


def test_prune_removes_only_settled_debris_unless_told_more(flashgen, caches):
    cache = caches[0]
    fill(cache, GPUS["t4"])
    truncate(only(cache.path, "*.cubin"))
    truncate(only(cache.path, "*.json"))
    fill(cache, block_n=16)
    fill(cache, origin="estimated")
    fill(cache, block_n=64)
    (cache.path / "kernels" / f".{'0' * 32}.tmp").touch()
    assert removed(flashgen, cache) == []
    age(cache.path)
    assert removed(flashgen, cache) == ["cu", "cubin", "meta", "ptx", "tmp"]
    err = flashgen("cache prune").err
    assert all(f"--{flag} would remove" in err for flag in ("kernels", "trials", "estimates")) and "Nothing" in err


def test_prune_keeps_measurements_their_kernels_failures_and_other_peoples_files(flashgen, caches, tmp_path):
    cache = caches[0]
    cache.store_binary(Binary("key", copy_source(), "", b"copy", ""), GPU.target, COPY_NAME, None)
    cache.store_check(fill(cache, block_n=16), GPU, "hardware", {"passed": False})
    fill(cache, block_n=64, origin="estimated")
    fill(cache)
    fill(cache, GPUS["t4"], origin="estimated")
    foreign = "notes.tmp", "kernels/mine.cu", "kernels/.mine.tmp", f"trials/{GPU.model}/mine.jsonl"
    for name in foreign:
        (cache.path / name).touch()
    (cache.path / "kernels" / f"mma-sm_80-{'0' * 20}.cu").symlink_to(cache.path / "notes.tmp")
    age(cache.path)
    kernel = ["cu", "cubin", "meta", "ptx"]
    assert removed(flashgen, cache, "--kernels") == kernel
    assert removed(flashgen, cache, "--trials --device emu:t4") == ["jsonl"]
    gone = removed(flashgen, cache, "--kernels --estimates --trials --device emu:a100")
    assert gone == sorted([*kernel, "hardware", "json", "jsonl"])
    assert sorted(record.origin for _, record in cache.winners("*/*")) == ["estimated", "measured"]
    assert len(list(cache.path.rglob("*.cubin"))) == 3 and all((cache.path / name).exists() for name in foreign)
