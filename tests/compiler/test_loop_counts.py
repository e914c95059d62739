"""The counts of loops that copy: a decoding step, and the producer of a Hopper kernel."""

import pytest

from flashgen.checking.statistics import loop_instructions
from flashgen.compiler import compile_source, sass
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem


def counted(pins, **fields):
    variant = variants(Problem(heads=1, seqlen_k=512, head_dim=64, **fields), GPUS["h100"], pins)[0]
    binary = compile_source(variant.source, variant.target)
    return loop_instructions(variant, binary), sass.producer_loop(sass.disassemble(binary.cubin))


def test_the_producer_takes_the_branch_that_loads_and_not_the_loop_over_tiles():
    listing = """
.L_tile:
        /*0000*/       UTMALDG.4D [UR8], [UR4] ;
.L_block:
        /*0010*/   @P0 BRA `(.L_values) ;
        /*0020*/       LDGSTS.E.BYPASS.128 [R0], [R2.64] ;
.L_values:
        /*0030*/       LDGSTS.E.64 [R1], [R4.64] ;
        /*0040*/   @P1 BRA `(.L_block) ;
        /*0050*/   @P2 BRA `(.L_tile) ;
"""
    loop = sass.producer_loop(listing)
    assert loop == ["BRA", "LDGSTS.E.BYPASS.128", "LDGSTS.E.64", "BRA"] and sass.copied_bytes(loop) == 24


@pytest.mark.slow
@pytest.mark.parametrize(("page_size", "copy", "copies"), [(1, "LDGSTS", 8), (16, "UTMALDG", 2)])
def test_a_paged_producer_is_counted_for_a_whole_block_of_keys(page_size, copy, copies):
    pins = {"family": "wgmma", "block_m": 64, "block_n": 64, **({"paged_tma": True} if page_size > 1 else {})}
    figures, loop = counted(pins, seqlen_q=512, varlen=True, page_size=page_size)
    assert sum(opcode.startswith(copy) for opcode in loop) == copies and any("LDG.E" in opcode for opcode in loop)
    assert (figures["producer_instructions"], figures["per_kib_copied"]) == (len(loop), None)


def test_a_decoding_step_is_counted_for_each_kib():
    figures, _ = counted({"family": "mma", "block_m": 16, "block_n": 64, "warps": 4}, seqlen_q=1, kvcache=True)
    kib_for_each_warp = 2 * 64 * 64 * 2 / 1024 / 4
    assert figures["per_kib_copied"] == pytest.approx(figures["instructions"] / kib_for_each_warp, abs=0.05)
    assert figures["producer_instructions"] is None
