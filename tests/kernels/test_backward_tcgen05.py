"""What only the tcgen05 backward kernel has: its instruction count, its knobs, its memory, and its hand-overs."""

import itertools

import numpy as np
import pytest

from flashgen.checking.correctness import check_cases
from flashgen.checking.statistics import loop_bank_conflicts
from flashgen.compiler import sass
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, families, variants
from flashgen.kernels.backward import Tcgen05Backward
from tests.checking.backward_kernels import device_of
from tests.checking.faults import with_fault
from tests.kernels.gradient_scenes import Scene, build
from tests.kernels.targets import large

B200 = GPUS["b200"]
FLASH_ATTN_4 = 7.16  # instructions for each score, in bf16 at head dim 128


def variant_of(dims, dtype="bf16", features=None, **pins):
    problem = large(dtype, dims[0], value_dim=dims[1], backward=True, **features or {})
    return variants(problem, B200, {"family": "tcgen05", "splits": 1, **pins})[0]


@pytest.mark.parametrize("gpu", ["b200", pytest.param("b300", marks=pytest.mark.slow)])
def test_the_default_takes_no_more_instructions_than_flash_attn_4(gpu):
    variant, binary = default_variant(large("bf16", 128, backward=True), GPUS[gpu], build)
    assert (variant.family, variant.target, binary.ptxas_warning) == ("tcgen05", GPUS[gpu].specific_target, None)
    loop = [instruction.opcode for instruction in sass.softmax_path(sass.disassemble(binary.cubin), loading=False)]
    scores = variant.scores_per_thread
    assert (sass.tensor_memory_words(loop), loop.count("MUFU.EX2")) == (2 * scores, scores)  # S and dP are read once
    assert len(loop) <= FLASH_ATTN_4 * scores


@pytest.mark.parametrize(("dtype", "dims"), [("bf16", (136, 64)), ("fp16", (64, 136)), ("tf32", (64, 64))], ids=str)
def test_other_families_serve_what_it_does_not(dtype, dims):
    served = families(large(dtype, dims[0], value_dim=dims[1], backward=True).spec, B200)
    assert served == ["mma"] * (dtype != "tf32") + ["simt"]


def test_every_shape_fits_the_registers_and_starts_each_tile_where_its_swizzle_does():
    """A register increase that the block cannot supply waits for ever, and hardware need not report either fault."""
    for dims in itertools.product(range(16, 129, 16), repeat=2):
        variant = variant_of(dims, stages=2, overlap=True, bulk_add=True, l2_hints=False)
        producer, compute, reduce = split = variant.register_split
        assert producer + 2 * compute + reduce <= 4 * variant.entry_registers and not any(n % 8 for n in split)
        starts = [layout.nbytes for layout in variant.layouts.values()] + [variant.offsets[at] for at in ("q", "ds")]
        assert not any(start % 1024 for start in starts), dims


# Between them, these have each swizzle in one panel and in several.
SWEEP = [
    ((128, 128), "bf16", {"causal": True}, {"stages": 2, "overlap": True, "bulk_add": True, "l2_hints": True}),
    ((96, 112), "fp16", {}, {"stages": 3, "overlap": False, "bulk_add": False, "l2_hints": False}),
    ((112, 32), "fp16", {"varlen": True}, {"stages": 3, "overlap": False, "bulk_add": True, "l2_hints": False}),
    ((64, 128), "bf16", {"softcap": 30}, {"stages": 2, "overlap": True, "bulk_add": False, "l2_hints": True}),
    ((40, 8), "bf16", {"dropout": 0.1}, {"stages": 3, "overlap": True, "bulk_add": True, "l2_hints": False}),
]


def test_the_sweep_leaves_out_no_knob_value_and_no_plan_of_memory():
    swept = [variant_of(*case, **pins) for *case, pins in SWEEP]
    derived = {"dq_overwrites_ds": (True, False), "dout_stages": (1, 2)}
    for name, values in {**Tcgen05Backward.space, **derived}.items():
        assert {getattr(variant, name) for variant in swept} == set(values), name
    kinds = {(variant.bulk_add, variant.dq_subtile.columns) for variant in swept}
    assert kinds >= {(True, 16), (True, 32), (False, 32)}


@pytest.mark.slow
@pytest.mark.parametrize(("dims", "dtype", "features", "pins"), SWEEP, ids=lambda x: str(x).replace(" ", ""))
def test_every_knob_value_passes_the_check(dims, dtype, features, pins):
    """The check chooses the splits itself."""
    variant = variant_of(dims, dtype, features, **pins)
    assert "warning" not in build(variant).log and build(variant).registers == variant.entry_registers
    assert 0.01 < check_cases(device_of(variant), variant, build(variant), "short") <= 1


@pytest.mark.slow
def test_a_step_has_no_bank_conflict():
    variant = variant_of((128, 128))
    assert loop_bank_conflicts(variant, build(variant)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("head_dim", "has_tiles"), [(64, True), (128, False)])
def test_a_dense_bias_passes_through_shared_memory_where_that_has_room(head_dim, has_tiles):
    mask = np.random.default_rng(0).normal(size=(1, 1, 200, 136)).astype(np.float16)
    scene = Scene("tcgen05", ((200, 136),), (1, 1), (head_dim, head_dim), {"dense_mask": True}, mask=mask)
    assert bool(scene.variant.bias_tile_bytes) == has_tiles
    scene.check()


WAIT_STORE, WAIT_LOAD = "tmem_wait_store();\n    ", "\n    tmem_wait_load();"
NO_WAIT_STORE, NO_WAIT_LOAD = "no tcgen05.wait::st", "no tcgen05.wait::ld"
NO_COMMIT, OVERRUN = "no wait for a later tcgen05.commit", "no wait for the phase before"
P_READY, DS_READY, DQ_READ = "shared.signal(P_READY)", "fence_proxy_async()", "\n    shared.signal(DQ_READ)"
S_AGAIN = "issue_scores<KLayout, QLayout>(tmem + TMEM_S, now.k(), now.queries.tile())"
# The head dim, the text to replace, what takes its place, and what the check says.
FAULTS = {
    "no wait for the store of P": (16, WAIT_STORE + P_READY, P_READY, NO_WAIT_STORE),
    "no wait for the store of dS": (16, WAIT_STORE + DS_READY, DS_READY, NO_WAIT_STORE),
    "no wait for the load of S": (16, f"TMEM_S + at.query);{WAIT_LOAD}", "TMEM_S + at.query);", NO_WAIT_LOAD),
    "no wait for the load of dQ": (16, WAIT_LOAD + DQ_READ, DQ_READ, NO_WAIT_LOAD),
    "no fence before a signal": (16, "fence_before_sync(), ", "", "no tcgen05.fence::before"),
    "no fence after a wait": (16, "parity);\n    fence_after_sync();", "parity);", "no tcgen05.fence::after"),
    "no fence for dS in shared memory": (16, "fence_proxy_async();  // The GEMM", "//", "no fence.proxy.async"),
    "no dealloc": (16, "tmem_dealloc<TMEM_COLUMNS>(tmem);", "", "free it with tcgen05.dealloc"),
    "an early dealloc": (16, "shared.wait(ALL_READ, 0);", "", "dealloc of warp 1 frees"),
    "P overwritten early": (16, "issue_dkv<OLayout>(", f"{S_AGAIN}, issue_dkv<OLayout>(", "wrong result"),
    "no wait for S": (16, "shared.wait(S_READY, shared.odd);", "", NO_COMMIT),
    "no wait for P": (16, "now.wait(P_READY, now.odd);", "", f"{OVERRUN}|{NO_WAIT_STORE}"),
    "no wait for dS": (16, "now.wait(DS_READY, now.odd);", "", NO_WAIT_STORE),
    "dQ overwritten early by dP": (128, "now.wait(DQ_READ, now.odd ^ 1);", "", f"{OVERRUN}|{NO_WAIT_LOAD}"),
    "dO released early": (128, "mma_commit(now.douts.empty", "mbarrier_arrive(now.douts.empty", "in-flight"),
    "a buffer of dQ reused early": (64, "tma_store_wait();\n  __syncwarp", ";\n  __syncwarp", "bulk.wait_group"),
    "dS not transposed": (16, "<BLOCK_M, D, true, true>", "<BLOCK_M, D, false, true>", "wrong result"),
}
QUICK_FAULTS = "no wait for the store of P", "no fence after a wait", "P overwritten early"


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=() if name in QUICK_FAULTS else pytest.mark.slow) for name in FAULTS]
)
def test_the_check_reports(fault):
    head_dim, old, new, message = FAULTS[fault]
    variant = variant_of((head_dim, head_dim))
    binary = with_fault(variant, old, new)
    with pytest.raises(KernelError, match=message):
        check_cases(device_of(variant), variant, binary, "short")
