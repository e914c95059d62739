"""After `warmup`, calls up to its sizes do nothing slow."""

import contextlib
import dataclasses
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import flashgen
from flashgen.cache import Cache, store
from flashgen.checking import Verdict
from flashgen.compiler import nvrtc
from flashgen.errors import ArgumentError
from flashgen.runtime import selection
from tests.cache import records
from tests.standin import kernels, on_standin
from tests.standin.arrays import install_doubles
from tests.standin.machine import HANDLES

SIZES = {"heads": 4, "kv_heads": 2, "head_dim": 16, "causal": True}
SLOW_EVENTS = "open", "import", "compile", "os.listdir", "os.scandir", "subprocess.Popen", "ctypes.dlopen"

ON_THE_EMULATOR = f"""
import sys
import numpy as np
import flashgen

q, (k, v), row = np.ones((2, 1, 4, 16), "f2"), np.ones((2, 6, 3, 2, 16), "f2"), np.ones((2, 1, 2, 16), "f2")
flashgen.warmup(flashgen.Problem(batch=2, seqlen_q=1, seqlen_k=8, kvcache=True, page_size=3, **{SIZES}))
sys.addaudithook(lambda event, details: event in {SLOW_EVENTS} and print(event, details[0]))
table = [[0, 1, 2], [3, 4, 5]]
out = flashgen.attention_with_kvcache(q, k, v, k=row, v=row, cache_seqlens=7, block_table=table, causal=True)
assert (out == 1).all()
"""


@contextlib.contextmanager
def nothing_slow():
    """For a child process: an audit hook stays for good."""
    heard, before = [], set(HANDLES)
    sys.addaudithook(lambda event, details: event in SLOW_EVENTS and heard.append((event, details[0])))
    store.compile_source = nvrtc.compile_source = None
    yield
    assert not tuple(heard), tuple(heard)
    assert not [
        handle for handle in set(HANDLES) - before if isinstance(HANDLES[handle], kernels.Module | kernels.Function)
    ]


@on_standin(gpu="h100", idle=True)
def test_no_call_up_to_the_sizes_does_anything_slow(tmp_path):
    tensor, source = install_doubles()["torch"], os.environ["FLASHGEN_CACHE"]
    os.environ["FLASHGEN_CACHE"] = str(tmp_path)
    problems = (
        flashgen.Problem(batch=4, seqlen_q=300, window=(99, 0), **SIZES),
        flashgen.Problem(batch=4, seqlen_q=300, varlen=True, **SIZES),
        flashgen.Problem(batch=4, seqlen_q=2, seqlen_k=1024, kvcache=True, page_size=3, **SIZES),
    )
    flashgen.warmup(iter(problems), cache=source)

    def empty(*shape, dtype=np.float16):
        return tensor.allocate(shape, dtype)

    with nothing_slow():
        for batch, queries, keys in itertools.product((1, 3, 4), (1, 20, 300), (1, 70, 300)):
            q, k = empty(batch, queries, 4, 16), empty(batch, keys, 2, 17).view((batch, keys, 2, 16), None, 1)
            flashgen.attention(q, k, k, causal=True, window=(99, 0))
            k, offsets = empty(batch * keys, 2, 16), empty(batch + 1, dtype=np.int64)
            flashgen.attention_varlen(empty(batch * queries, 4, 16), k, k, offsets, offsets, causal=True)
        for batch, pages in itertools.product((1, 3, 4), (1, 20, 342)):
            row, caches = empty(batch, 1, 2, 16), (empty(9, 3, 2, 16), empty(9, 3, 2, 16))
            state = {"cache_seqlens": empty(batch, dtype=np.int32), "block_table": empty(batch, pages, dtype=np.int32)}
            flashgen.attention_with_kvcache(empty(batch, 1, 4, 16), *caches, k=row, v=row, causal=True, **state)


def test_nor_in_a_new_process_on_the_emulator():
    variables = os.environ | {"FLASHGEN_DEVICE": "emu:a100", "FLASHGEN_VERIFY": "0"}
    child = subprocess.run([sys.executable, "-c", ON_THE_EMULATOR], env=variables, capture_output=True, text=True)
    assert (child.returncode, child.stdout, child.stderr) == (0, "", "")


def test_records_are_used_and_each_binary_is_checked_once_in_one_worker(tmp_path, monkeypatch):
    cache, _ = records.empty_caches(tmp_path, monkeypatch)
    monkeypatch.setenv("FLASHGEN_CACHE", str(cache.path))
    tuned = {length: dataclasses.replace(records.PROBLEM, seqlen_q=length, seqlen_k=length) for length in (16, 4096)}
    cache.store_winner(records.winner(tuned[16], block_n=16))
    cache.store_winner(records.winner(tuned[4096], block_n=32))
    checks = []

    def verify(worker, cache, device, variant, binary, level):
        checks.append((worker, binary.checksum))
        return Verdict(True, level, "emulator")

    monkeypatch.setattr(selection, "verify", verify)
    flashgen.warmup(dataclasses.replace(records.PROBLEM, seqlen_q=2048, seqlen_k=2048), device="emu:a100")
    workers, binaries = map(set, zip(*checks, strict=True))
    assert (len(workers), len(binaries)) == (1, len(checks))

    monkeypatch.delattr(Cache, "build")
    for length, origin, block_n in [
        (9, "measured", 16),
        (32, "measured", 16),
        (2048, "measured", 32),
        (128, "default", 0),
    ]:
        kernel = flashgen.load(
            dataclasses.replace(records.PROBLEM, seqlen_q=length, seqlen_k=length), device="emu:a100"
        )
        assert kernel.origin == origin
        assert not block_n or kernel.config["block_n"] == block_n


@pytest.mark.parametrize("problems", [None, "llama", [{"heads": 2}]])
def test_warmup_needs_problems(problems):
    with pytest.raises(ArgumentError, match=r"pass a flashgen\.Problem"):
        flashgen.warmup(problems)
