"""The check of the append and merge kernels passes the real ones, and keeps a wrong one from writing."""

import numpy as np
import pytest

import flashgen
from flashgen.checking.copies import check_copies
from flashgen.compiler import compile_source
from flashgen.devices import open_device
from flashgen.errors import KernelError
from flashgen.kernels.copy import copy_source
from flashgen.runtime import selection
from flashgen.runtime.dispatch import default_cache

FAULTS = {
    "an append by slot": ("slot % p.page_size", "(slot + 1) % p.page_size"),
    "an append with rotary embedding": ("first + (part == K", "first - 1 + (part == K"),
    "an append that quantises": ("y / descale", "y * descale"),
    "a merge in fp16": ("if (isinf(lse)) continue;", ""),
}


def planted(fault):
    old, new = FAULTS[fault]
    assert copy_source().count(old) == 1
    return copy_source().replace(old, new)


@pytest.mark.parametrize("gpu", ["h100", *(pytest.param(x, marks=pytest.mark.slow) for x in ("a100", "rtx4090", "t4"))])
def test_the_kernels_pass(gpu):
    device = open_device(f"emu:{gpu}")
    assert 0.5 < check_copies(device, selection.copy_binary(device, default_cache())) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", [fault for fault in FAULTS if "slot" not in fault])
def test_a_planted_fault_fails(fault):
    device = open_device("emu:t4")
    with pytest.raises(KernelError, match=fault):
        check_copies(device, compile_source(planted(fault), device.gpu.target))


def test_a_wrong_kernel_is_never_used(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(selection, "copy_source", lambda: planted("an append by slot"))
    (k_cache, v_cache), row = np.zeros((2, 1, 2, 1, 8), np.float16), np.ones((1, 1, 8), np.float16)
    with pytest.raises(KernelError, match=r"failed their check .* an append by slot"):
        flashgen.append_kv(k_cache, v_cache, row, row, [0], device="emu:t4")
    assert not k_cache.any() and len(list(tmp_path.glob("checks/*/*"))) == 1
