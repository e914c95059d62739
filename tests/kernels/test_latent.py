"""Hopper's kernel for value dims over 256: its results, the work that it saves, and the faults of its pipeline."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

import flashgen
from flashgen.checking.correctness import check_cases
from flashgen.compiler import Binary, compile_source, sass
from flashgen.emulator.instructions import warpgroup
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, families, stored_variant, variants
from flashgen.kernels.wgmma_latent import WgmmaLatent
from flashgen.problem import Problem
from tests.kernels.scenes import Scene
from tests.kernels.targets import HOPPER, build

slow = pytest.mark.slow
H100 = GPUS[HOPPER.gpu]
BLOCK = 64  # rows in a tile, and keys in a block
DECODING = Problem(
    heads=16, kv_heads=1, seqlen_q=1, seqlen_k=8192, head_dim=576, value_dim=512, dtype="bf16", causal=True,
    kvcache=True, page_size=16, shared_kv=True,
)  # fmt: skip
DENSE = {"kvcache": False, "page_size": None}
VARLEN = {"kvcache": False, "varlen": True}


def latent(**fields):
    return dataclasses.replace(DECODING, **fields)


def load(problem, **pins):
    return flashgen.load(problem, device="emu:h100", config={"family": "wgmma", **pins})


def decoding_kernel(problem, splits):
    """One binary serves every length and every number of splits."""
    return load(problem, **variants(DECODING, H100)[0].config | {"splits": splits})


@pytest.mark.parametrize(
    "fields",
    [{}, {"heads": 128, "batch": 64}, {"page_size": 1}, {"page_size": None}, VARLEN, DENSE, {"shared_kv": False},
     DENSE | {"head_dim": 512, "seqlen_q": 8192, "shared_kv": False}, {"out_dtype": "fp32"}, {"value_dim": 257}],
    ids=str,
)  # fmt: skip
def test_it_is_hoppers_default(fields):
    problem = latent(**fields)
    variant, _ = default_variant(problem, H100, lambda variant: Binary("", "", "", b"", ""))
    assert (type(variant), variant.config["family"]) == (WgmmaLatent, "wgmma")
    assert variant.block_n == BLOCK or not problem.shared_kv
    assert variant.packed_heads == problem.heads or problem.seqlen_q > BLOCK


@pytest.mark.parametrize("fields", [{"dtype": "fp8"}, {"kv_dtype": "fp8"}, {"dtype": "tf32"}], ids=str)
def test_other_precisions_are_left_to_other_families(fields):
    assert "wgmma" not in families(latent(**fields).spec, H100)


def test_a_released_record_keeps_its_kernel():
    config = {"family": "mma", "block_m": 64, "block_n": 32, "warps": 8, "stages": 1, "q_in_registers": False}
    config |= {"lazy_rescale": True, "splits": 16}
    assert stored_variant(latent(heads=128, shared_kv=False), H100, config).config.items() >= config.items()


@pytest.mark.parametrize("splits", [1, 3])
def test_several_causal_tokens_over_pages(splits):
    """The sequences have odd and even numbers of blocks, or none, and each takes two tiles."""
    problem = latent(batch=4, seqlen_q=5, seqlen_k=5 * BLOCK)
    Scene(problem, [(5, keys) for keys in (5 * BLOCK - 1, 0, BLOCK + 2, 3)]).check(decoding_kernel(problem, splits))


@pytest.mark.parametrize("scorer", [0, 1])
def test_a_maximum_that_one_consumer_finds_rescales_the_others_half(scorer):
    problem = latent(seqlen_k=4 * BLOCK)
    scene = Scene(problem)
    scene.k[0][(1 - scorer) * BLOCK, 0] = scene.q[0][0, 0]  # The blocks are visited last to first.
    [(_, lse)] = scene.check(decoding_kernel(problem, 1))
    assert lse[0, 0] > 15 > lse[1:].max()


def test_each_key_is_read_once_and_scored_once(blocks, monkeypatch):
    sums, products = warpgroup._fp32_sums, []
    monkeypatch.setattr(warpgroup, "_fp32_sums", lambda a, b, c: products.append(a.size * b.shape[2]) or sums(a, b, c))

    def work(keys):
        products.clear()
        problem = latent(seqlen_q=4, seqlen_k=keys)
        Scene(problem).check(decoding_kernel(problem, 1))
        return sum(block.read for block in blocks), sum(products)

    (short, _), (read, multiply_adds) = work(BLOCK), work(4 * BLOCK)
    beyond_the_keys = (read - short) / 3 - BLOCK * 576 * 2
    assert 0 <= beyond_the_keys <= 128 * 4  # For a block, each loading thread may read one entry of the block table.
    assert multiply_adds == BLOCK * 4 * BLOCK * (576 + 512)


def test_the_loop_has_no_spill_and_no_wait_that_it_does_not_need():
    binary = build(variants(DECODING, H100)[0])
    assert binary.ptxas_warning is None
    opcodes = sass.main_loop(sass.disassemble(binary.cubin))

    def count(start):
        return sum(opcode.startswith(start) for opcode in opcodes)

    # In a step, a consumer scores one block, and adds two blocks to its half of O.
    assert count("HGMMA") == (576 + 2 * BLOCK) // 16
    assert (count("WARPGROUP.DEPBAR"), count("BAR.ARV")) == (3, 1)
    assert BLOCK // 2 <= count("MUFU.EX2") < BLOCK
    assert len(opcodes) <= 600


SMALL = {"heads": 3, "seqlen_q": 23, "seqlen_k": 150, "batch": 2}
FORMS = {
    "V of its own, a bias and an fp32 output": (
        DENSE | {"head_dim": 40, "value_dim": 264, "shared_kv": False, "mask": "bias", "out_dtype": "fp32"},
        {"block_n": 32, "stages": 3, "pack_gqa": False, "splits": 1},
    ),
    "a ragged batch over pages of 1, with every score feature": (
        VARLEN | {"page_size": 1, "window": (70, 0), "softcap": 3, "alibi": True, "sinks": True, "dtype": "fp16"},
        {"splits": 4},
    ),
    "a packed batch": (VARLEN | {"page_size": None, "heads": 1}, {"block_n": 48, "lazy_rescale": False, "splits": 1}),
    "a cache that is all V": ({"page_size": None, "head_dim": 384, "value_dim": 384}, {"persistent": False}),
    "V of its own over pages of 5": ({"page_size": 5, "shared_kv": False}, {"splits": 2}),
    "key padding, with packed heads and split keys": (
        DENSE | {"head_dim": 320, "value_dim": 300, "mask": "bool", "causal": False},
        {"block_n": 32, "stages": 4, "pack_gqa": True, "splits": 3},
    ),
}


@pytest.mark.parametrize("form", [*list(FORMS)[:2], *(pytest.param(form, marks=slow) for form in list(FORMS)[2:])])
def test_every_form_of_call(form):
    fields, pins = FORMS[form]
    problem = latent(**SMALL | fields)
    lengths = [(23, 150), (1 if problem.varlen else 23, 41)] if problem.spec.ragged else None
    scene = Scene(problem, lengths, mask_axes="bk" if problem.mask == "bool" else "bhqk", scale=-0.05)
    scene.check(load(problem, **pins))


@pytest.mark.parametrize("paged_tma", [True, pytest.param(False, marks=slow)])
def test_a_tile_of_one_block_may_end_before_every_loading_warp_has_reached_q(paged_tma):
    """With one head in a group, TMA loads Q, and so only one of the warps that load pages takes part in that."""
    problem = latent(batch=3, heads=1, seqlen_k=32, head_dim=320, value_dim=264)
    kernel = load(problem, block_n=32, splits=1, paged_tma=paged_tma)
    Scene(problem).check(kernel, sm_margin=H100.sms - 2)


@slow
def test_a_sequences_bits_do_not_depend_on_the_tiles_before_it():
    """Which consumer scores a block decides the order of its sum, so that must not carry over from tile to tile."""
    problem = latent(batch=3, seqlen_k=3 * BLOCK)
    scene, kernel = Scene(problem), decoding_kernel(problem, 1)
    for apart, queued in zip(scene.run(kernel), scene.run(kernel, sm_margin=H100.sms - 2), strict=True):
        np.testing.assert_array_equal(apart[1], queued[1])


# For each fault: the text to replace, what takes its place, and how the report starts.
FAULTS = {
    "no proxy fence after P": ("fence_proxy_async();\n  named_barrier_arrive", "named_barrier_arrive", "fence"),
    "V is freed early": ("wgmma_wait<1>(pv.o);", "", "race|in-flight"),
    "the other's maximum is lost": ("softmax.row_max[0] = row.x,", "", "wrong result"),
    "rows that are no keys stay in V": ("pv.issue(probs, cleared(v, n))", "pv.issue(probs, v)", "wrong result"),
}


@functools.cache
def faultless():
    variant = variants(latent(**DENSE, heads=1, head_dim=392, value_dim=264, mask="bool"), H100, {"splits": 1})[0]
    assert check_cases(HOPPER.device(), variant, build(variant), "short") <= 1
    return variant


@slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_rejects_a_planted_fault(fault):
    (old, new, report), variant = FAULTS[fault], faultless()
    assert old in variant.source, "the fault was not planted: the template has changed"
    binary = compile_source(variant.source.replace(old, new), H100.target)
    with pytest.raises(KernelError, match=f"^(?:{report})"):
        check_cases(HOPPER.device(), variant, binary, "short")


@slow
@pytest.mark.parametrize(
    "fields",
    [VARLEN | {"page_size": 1}, DENSE | {"head_dim": 512, "seqlen_q": 8192, "shared_kv": False, "mask": "bias"}],
    ids=str,
)
def test_the_first_default_that_is_tried_compiles_cleanly(fields):
    tried = []
    _, binary = default_variant(latent(**fields), H100, lambda variant: tried.append(variant) or build(variant))
    assert (len(tried), binary.ptxas_warning) == (1, None)


def test_no_line_is_wider_than_120_columns():
    for (fields, _), shared_kv, end in itertools.product(FORMS.values(), (False, True), (0, -1)):
        problem = latent(**SMALL | fields)
        spec = dataclasses.replace(problem, shared_kv=shared_kv and problem.head_dim >= problem.value_dim).spec
        knobs = {knob: values[end] for knob, values in WgmmaLatent.space_for(spec).items()}
        lines = WgmmaLatent(gpu=H100, spec=spec, **knobs).source.splitlines()
        assert [line for line in lines if len(line) > 120] == []
