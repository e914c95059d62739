"""Gathers for wgmma, cache policies, FP8 widening and dependent launches, as Triton and Gluon emit them."""

import re

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from flashgen.emulator import Hazard, Memory, Program
from flashgen.gpus import GPUS
from tests.emulator import serving_kernels
from tests.emulator.foreign import assert_uses, described, passes, run, whole_numbers
from tests.emulator.hopper_kernels import compile_gluon, gluon_descriptor
from tests.emulator.triton_kernels import compile_triton

pytestmark = pytest.mark.usefixtures("private_triton_cache")


def gathered_dot_is_right(counts=True, edit=str):
    types = [gluon_descriptor(64), "*fp16", "*i32", "*fp32"]
    kernel = compile_gluon(serving_kernels.gathered_dot, types, {"COUNTS": counts}, aligned=[1])
    (a, b), c = whole_numbers("fp16", (64, 64), (99, 64)), np.zeros((64, 64), np.float32)
    rows = np.random.default_rng(0).permutation(99)[:64].astype(np.int32)
    arrival = "cp async mbarrier arrive" + " noinc" * counts
    uses = [
        arrival,
        "createpolicy fractional",
        "cp bulk tensor L2::cache_hint",
        "cp cg L2::cache_hint",
        "wgmma m64n64k16",
    ]
    run(kernel, *described(kernel, a), b, rows, c, uses=uses, edit=edit)
    return np.array_equal(c, a.astype(float) @ b[rows].astype(float))


@pytest.mark.parametrize("counts", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_wgmma_reads_rows_that_cp_async_gathered(counts):
    assert gathered_dot_is_right(counts)


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("fence", r"fence\.proxy\.async[\w.:]*;(?!.*fence\.proxy)", ""),
        ("deadlock", r"\.noinc", ""),
        ("in-flight", r"cp\.async\.mbarrier\.arrive\.noinc\S*", "mbarrier.arrive.shared.b64 _,"),
    ],
)
def test_a_gather_that_is_handed_over_wrongly_is_noticed(kind, old, new):
    with pytest.raises(Hazard, match=f"^{kind}"):
        gathered_dot_is_right(edit=lambda ptx: re.sub(old, new, ptx, flags=re.DOTALL))


def test_a_wrong_swizzle_of_gathered_rows_is_noticed(plant):
    plant("swizzled", lambda right: lambda at, swizzle: at)
    assert not passes(gathered_dot_is_right)


def test_every_e4m3_code_widens_to_f16():
    kernel = compile_triton(serving_kernels.converted, ["*fp8e4nv", "*fp16"], {"N": 256}, capability=89, num_warps=1)
    codes, wide = np.arange(256, dtype=np.uint8).view(float8_e4m3fn), np.zeros(256, np.float16)
    run(kernel, codes, wide, uses=["cvt f16x2 e4m3x2"])
    np.testing.assert_array_equal(wide, codes.astype(np.float32))


def test_a_chain_of_dependent_launches_needs_its_waits():
    ptx = compile_triton(serving_kernels.doubled_in_turn, ["*fp32"], {"N": 32}, capability=90, num_warps=1).asm["ptx"]
    assert_uses(ptx, ["griddepcontrol wait", "griddepcontrol launch_dependents"])

    def chain(program):
        memory, stats = Memory(1 << 20), None
        memory.write(x := memory.allocate(128), np.ones(32, np.float32))
        arguments = [x.to_bytes(8, "little"), *map(bytes, program.parameter_sizes("doubled_in_turn")[1:])]
        shape = {"grid": (1, 1, 1), "block": (32, 1, 1), "gpu": GPUS["h100"]}
        for _ in range(3):
            stats = program.run("doubled_in_turn", arguments=arguments, memory=memory, overlaps=stats, **shape)
        return memory.read(x, 128).view(np.float32)

    np.testing.assert_array_equal(chain(Program(ptx)), 8)
    with pytest.raises(Hazard, match="dependency"):
        chain(Program(re.sub(r"griddepcontrol\.wait\s*;", "", ptx)))
