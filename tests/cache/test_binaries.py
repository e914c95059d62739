"""Cubins on disk: their names, damage to them, and disks that refuse them."""

import errno
import os
import subprocess
import sys
import warnings

import pytest

from flashgen.cache import Cache, binaries, store
from flashgen.compiler import binary_key, compile_source, nvrtc
from flashgen.errors import ArgumentError, CacheError, FlashgenWarning
from tests.cache.records import GPU, PROBLEM, empty_caches, only, truncate, winner

SOURCE = 'extern "C" __global__ void one(int* x) { *x = 1; }'

FILL = """
import sys, warnings
import numpy as np
import flashgen
from flashgen.cache import Cache
from tests.cache.records import PROBLEM, winner
warnings.simplefilter("error")
record = winner()
print("ready", flush=True)
sys.stdin.read()
for _ in range(10):
    Cache().store_winner(record)
    assert Cache().winners_for(record.problem, record.gpu) == [record]
kernel = flashgen.load(PROBLEM, device="emu:a100")
ones = np.ones((1, 5, 1, 16), np.float16)
assert (kernel(ones, ones, 3 * ones) == 3).all()
print(kernel.origin)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    return empty_caches(tmp_path, monkeypatch)[0]


@pytest.fixture
def compiles(monkeypatch):
    calls = []
    monkeypatch.setattr(store, "compile_source", lambda *given: calls.append(given) or compile_source(*given))
    return calls


def test_a_binary_is_compiled_once_and_lies_beside_its_source(cache, compiles):
    binary = cache.build(SOURCE, "sm_80", "one")
    assert Cache(cache.path).build(SOURCE, "sm_80", "one") == binary
    assert len(compiles) == 1
    assert only(cache.path, "*.cubin").read_bytes() == binary.cubin
    assert (only(cache.path, "*.cu").read_text(), only(cache.path, "*.ptx").read_text()) == (SOURCE, binary.ptx)


def test_the_name_depends_on_source_target_options_and_compiler(monkeypatch):
    keys = [binary_key(SOURCE, "sm_80"), binary_key(SOURCE + " ", "sm_80"), binary_key(SOURCE, "sm_86")]
    monkeypatch.setattr(nvrtc, "_OPTIONS", ())
    keys.append(binary_key(SOURCE, "sm_80"))
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (99, 0))
    assert len({*keys, binary_key(SOURCE, "sm_80")}) == 5


@pytest.mark.parametrize("suffix", ["cubin", "cu", "ptx", "meta"])
def test_a_truncated_file_is_a_warning_and_is_rebuilt(cache, suffix):
    binary = cache.build(SOURCE, "sm_80", "one")
    truncate(only(cache.path, f"*.{suffix}"))
    with pytest.warns(FlashgenWarning, match="damaged"):
        assert cache.build(SOURCE, "sm_80", "one") == binary
    assert Cache(cache.path, strict=True).build(SOURCE, "sm_80", "one") == binary


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["cubin", "cu", "ptx", "meta"])
def test_a_missing_file_is_rebuilt_quietly(cache, suffix):
    binary = cache.build(SOURCE, "sm_80", "one")
    only(cache.path, f"*.{suffix}").unlink()
    assert cache.build(SOURCE, "sm_80", "one") == binary
    assert Cache(cache.path, strict=True).build(SOURCE, "sm_80", "one") == binary


def test_strict_never_compiles_nor_hands_out_damage(cache, compiles):
    cache.build(SOURCE, "sm_80", "one")
    truncate(only(cache.path, "*.cubin"))
    with pytest.warns(FlashgenWarning, match="damaged"), pytest.raises(CacheError, match="flashgen cache build"):
        Cache(cache.path, strict=True).build(SOURCE, "sm_80", "one")
    assert len(compiles) == 1


def test_another_compilers_binary_is_stale_unless_compiling_is_forbidden(cache, compiles):
    binary = compile_source(SOURCE, "sm_80")
    binaries.store(cache.path, "one-sm_80-older", binary, "sm_80", None)
    assert Cache(cache.path, strict=True).build(SOURCE, "sm_80", "one") == binary
    assert not compiles
    cache.build(SOURCE, "sm_80", "one")
    assert len(compiles) == 1


def test_shipped_binaries_are_read_in_place(tmp_path, monkeypatch, compiles):
    cache, shipped = empty_caches(tmp_path, monkeypatch)
    assert shipped.build(SOURCE, "sm_80", "one") == cache.build(SOURCE, "sm_80", "one")
    assert len(compiles) == 1
    assert not cache.path.exists()


@pytest.mark.parametrize(("call", "code"), [("mkdir", errno.EROFS), ("fsync", errno.ENOSPC), ("replace", errno.ESTALE)])
def test_a_disk_that_refuses_costs_one_warning_and_nothing_stored(cache, monkeypatch, call, code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    old, new = winner(), winner(time_ms=0.5)
    Cache(cache.path).store_winner(old)
    monkeypatch.setattr(os, call, refuse)
    if call == "mkdir":  # the folder of the records exists already
        monkeypatch.setattr(os, "fsync", refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert cache.build(SOURCE, "sm_80", "one") == compile_source(SOURCE, "sm_80")
        cache.store_winner(new)
    (warning,) = caught
    assert os.strerror(code) in str(warning.message) and "FLASHGEN_CACHE" in str(warning.message)
    assert cache.winners_for(PROBLEM, GPU) == [new, old]  # from memory, then from the disk
    assert [path.suffix for path in cache.path.rglob("*") if path.is_file()] == [".json"]


def test_the_meta_is_published_last_and_nothing_is_read_back(cache, monkeypatch):
    published = []
    monkeypatch.setattr(os, "replace", lambda source, target: published.append(str(target).rpartition(".")[2]))
    assert cache.build(SOURCE, "sm_80", "one") == compile_source(SOURCE, "sm_80")
    assert published == ["cubin", "cu", "ptx", "meta"]


def test_the_folder_is_the_argument_then_the_variable_then_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHGEN_CACHE", str(tmp_path / "variable"))
    assert (Cache(tmp_path / "argument").path.name, Cache().path.name) == ("argument", "variable")
    monkeypatch.delenv("FLASHGEN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Cache().path == tmp_path / "flashgen"
    assert not list(tmp_path.iterdir())
    with pytest.raises(ArgumentError, match="folder's path"):
        Cache(3)


@pytest.mark.slow
def test_eight_processes_fill_one_cache(cache, pytestconfig):
    variables = {**os.environ, "FLASHGEN_CACHE": str(cache.path), "FLASHGEN_VERIFY": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [
        subprocess.Popen([sys.executable, "-c", FILL], env=variables, cwd=pytestconfig.rootpath, **pipes)
        for _ in range(8)
    ]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * 8
    for child in children:
        child.stdin.close()
    for child in children:
        with child:
            assert (child.stdout.read(), child.wait()) == ("measured\n", 0)
    files = sorted(path.suffix for path in cache.path.rglob("*") if path.is_file())
    assert files == sorted([".json", *2 * [".cu", ".cubin", ".meta", ".ptx"]])  # the kernel, and the copy kernels
    assert all(binaries.load(cache.path, path.stem) for path in cache.path.rglob("*.meta"))
