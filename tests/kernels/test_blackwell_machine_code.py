"""What ptxas makes of the tcgen05 family: its softmax loop, its products and its registers."""

import re

import pytest

from flashgen.compiler import sass
from flashgen.gpus import GPUS, REGISTERS_PER_SM
from flashgen.kernels import FAMILIES, default_variant, variants
from tests.kernels.targets import BLACKWELL, build, large


def count(opcodes, start):
    return sum(opcode.startswith(start) for opcode in opcodes)


# FlashAttention-4's instructions and MUFU in a step of 128 scores, in bf16.
@pytest.mark.parametrize(
    ("gpu", "head_dim", "causal", "instructions", "mufu"),
    [
        ("b200", 64, False, 503, 113),
        ("b200", 128, False, 532, 113),
        ("b200", 128, True, 499, 113),
        ("b300", 128, False, 374, 129),
    ],
)
def test_the_softmax_loop_is_no_longer_than_flash_attention_4s(gpu, head_dim, causal, instructions, mufu):
    problem = large("bf16", head_dim, causal)
    variant, binary = default_variant(problem, GPUS[gpu], build)
    assert (variant, binary.ptxas_warning) == (variants(problem, GPUS[gpu])[0], None)
    listing = sass.disassemble(binary.cubin, encodings=True)
    opcodes = [instruction.opcode for instruction in sass.softmax_path(listing)]
    assert len(opcodes) <= instructions and count(opcodes, "MUFU") <= mufu

    # The counted path holds all of a step's work, and reads S once.
    assert (variant.family, variant.block_n, sass.tensor_memory_words(opcodes)) == ("tcgen05", 128, 128)
    assert count(opcodes, "MUFU.EX2") == 1 + 16 * (8 - variant.polynomial_eighths)
    assert (count(opcodes, "F2FP"), count(opcodes, "SYNCS.ARRIVE"), count(opcodes, "SHFL")) == (64, 3, 0)
    assert (count(opcodes, "LDTM.STAT") > 0) == (gpu == "b300")

    # The factor leaves before most exponentials, and the first part of P before the last quarter of them.
    start = next(i for i, opcode in enumerate(opcodes) if opcode.startswith("LDTM"))
    step = opcodes[start:] + opcodes[:start]
    factor, early, _ = (i for i, opcode in enumerate(step) if opcode.startswith("SYNCS.ARRIVE"))
    assert count(step[:factor], "MUFU") < 32 and count(step[early:], "MUFU") >= 4 * (8 - variant.polynomial_eighths)

    # Outside a uniform branch, ptxas would put a loop over the lanes round each product.
    assert "UTCHMMA" in listing and "BRA.U.ANY" not in listing


@pytest.mark.parametrize("registers", FAMILIES["tcgen05"].space["softmax_registers"])
def test_every_register_split_fits_the_pool_and_is_the_one_that_ptxas_makes(registers):
    """With fewer at entry, the pool would be smaller than the split assumes, and an increase would wait for ever."""
    variant = BLACKWELL.variant("fp16", 16, block_n=32, softmax_registers=registers)
    binary = build(variant)
    found = re.findall(r"USETMAXREG\S* (?:\w+, )?(0x\w+)", sass.disassemble(binary.cubin))
    other, same, softmax = sorted(int(digits, 16) for digits in found)
    assert 24 <= other == same <= binary.registers <= softmax == registers
    assert 128 * (2 * other + variant.consumers * softmax) <= variant.threads * binary.registers <= REGISTERS_PER_SM


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["b200", "b300"])
@pytest.mark.parametrize("dtype", ["fp16", "fp8"])
@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)])
def test_the_estimators_first_choice_does_not_spill(gpu, dtype, head_dim, value_dim):
    for causal in (False, True):
        variant = variants(large(dtype, head_dim, causal, value_dim=value_dim), GPUS[gpu])[0]
        assert (variant.family, build(variant).ptxas_warning) == ("tcgen05", None), variant
