"""The forms that Triton cannot emit, as nvcc compiles them from NVIDIA's CuTe, CUTLASS and libcu++."""

import functools
import importlib.metadata
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from flashgen.emulator import Program
from tests.emulator.foreign import assert_uses, whole_numbers
from tests.emulator.harness import launch

pytestmark = pytest.mark.slow


@functools.cache
def cute_ptx(architecture, source="cute_products.cu"):
    nvcc = shutil.which("nvcc") or pytest.fail("these tests need nvcc on PATH: install the CUDA toolkit")
    try:
        headers = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    except importlib.metadata.PackageNotFoundError:
        pytest.fail("these tests need CuTe's headers: pip install --no-deps nvidia-cutlass")
    options = ["-ptx", f"-arch={architecture}", "-std=c++17", "--expt-relaxed-constexpr", "-DNDEBUG", f"-I{headers}"]
    command = [nvcc, *options, "-o", "-", Path(__file__).with_name(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_product(ptx, entry, columns, gpu, rows=64, **options):
    (a, b), c = whole_numbers("fp16", (rows, 64), (columns, 64)), np.zeros((rows, columns), np.float32)
    launch(Program(ptx), a, b, c, entry=entry, threads=128, shared_bytes=a.nbytes + b.nbytes + 16, gpu=gpu, **options)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float).T)


@pytest.mark.parametrize("entry", ["k_major_80", "k_major_176", "n_major_80", "plain_k_major_176", "plain_n_major_176"])
def test_wgmma_of_odd_widths(entry):
    ptx, columns = cute_ptx("sm_90a"), int(entry.rpartition("_")[2])
    assert_uses(ptx, [f"wgmma m64n{columns}k16"])
    assert_product(ptx, entry, columns, "h100")


@pytest.mark.parametrize(
    "entry", ["k_major_96", "n_major_80", "n_major_96", "n_major_192", "plain_k_major_176", "plain_n_major_176"]
)
def test_tcgen05_of_odd_widths(entry):
    ptx, columns = cute_ptx("sm_100a", "cute_blackwell.cu"), int(entry.rpartition("_")[2])
    assert_uses(ptx, ["tcgen05 mma kind::f16", "tcgen05 ld 32x32b x16"])
    assert_product(ptx, entry, columns, "b200", rows=128, tcgen05_fences=False)


def test_turing_mma():
    ptx = cute_ptx("sm_75")
    assert_uses(ptx, ["mma m16n8k8 f16", "ldmatrix x4", "ldmatrix x4 trans"])
    assert_product(ptx, "turing", 32, "t4")


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_bulk_copies_and_adds_in_turn(seed):
    ptx, rows = cute_ptx("sm_90a", "library_sums.cu"), np.random.default_rng(0).normal(size=(6, 128)).astype(np.float32)
    copies = ["cp bulk mbarrier::complete_tx::bytes", "cp reduce bulk add f32", "fence proxy async global"]
    assert_uses(ptx, [*copies, "ld acquire gpu", "fence acq_rel gpu", "red relaxed gpu", "nanosleep"])
    sums = np.zeros(128, np.float32)
    launch(Program(ptx), rows, sums, np.zeros(2, np.int32), blocks=6, threads=128, gpu="h100", seed=seed)
    np.testing.assert_array_equal(sums, (2 * rows).cumsum(axis=0)[-1])
