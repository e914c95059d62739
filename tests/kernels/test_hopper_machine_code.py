"""What ptxas makes of the wgmma family: its main loop, its overlap and its registers."""

import re

import pytest

from flashgen.checking.statistics import loop_instructions
from flashgen.compiler import compile_source, sass
from flashgen.gpus import GPUS, REGISTERS_PER_SM
from flashgen.kernels import default_variant, variants
from tests.kernels.targets import HOPPER, build, large

H100 = GPUS[HOPPER.gpu]
WAIT_INSTRUCTIONS = 5  # at most, for a wait on an mbarrier with its address and its phase

# FlashAttention-4's instructions for each score, in bf16.
at_published_tiles = pytest.mark.parametrize(
    ("head_dim", "causal", "block_m", "block_n", "limit"),
    [
        (64, False, 192, 128, 6.53),
        (128, False, 128, 128, 7.06),
        (128, True, 128, 128, 7.34),
        (256, False, 128, 80, 10.62),
    ],
)


@at_published_tiles
def test_the_loop_is_no_longer_than_flash_attention_4s(head_dim, causal, block_m, block_n, limit):
    pins = {"block_m": block_m, "block_n": block_n}
    variant, binary = default_variant(large("bf16", head_dim, causal), H100, build, pins)
    assert (variant.family, binary.ptxas_warning) == ("wgmma", None)
    loop = loop_instructions(variant, binary)
    assert loop["per_score"] <= limit

    # The counted path holds all of an iteration's work, but for a late wait for K: that has a branch round it.
    opcodes = sass.main_loop(sass.disassemble(binary.cubin))

    def count(start):
        return sum(opcode.startswith(start) for opcode in opcodes)

    assert count("HGMMA") == (head_dim + block_n) // 16
    assert (count("WARPGROUP.ARRIVE"), count("WARPGROUP.DEPBAR"), count("SYNCS.ARRIVE")) == (2, 2, 2)
    assert (count("BAR.SYNC"), count("BAR.ARV")) == (variant.ping_pong, variant.ping_pong)
    assert count("MUFU.EX2") >= variant.scores_per_thread
    skipped_waits = 2 - count("SYNCS.PHASECHK")
    assert 0 <= skipped_waits <= variant.late_wait
    assert (loop["instructions"] + skipped_waits * WAIT_INSTRUCTIONS) / variant.scores_per_thread <= limit


@at_published_tiles
def test_the_exponentials_stay_between_the_two_waits(head_dim, causal, block_m, block_n, limit):
    pins = {"block_m": block_m, "block_n": block_n, "overlap": True}
    _, binary = default_variant(large("bf16", head_dim, causal), H100, build, pins)
    listing = sass.disassemble(binary.cubin)
    # The number of products that a wait leaves running becomes a part of its opcode.
    opcodes = sass.main_loop(re.sub(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", r"WAIT.\1", listing))
    first = opcodes.index("WAIT.1")
    from_first = opcodes[first:] + opcodes[:first]
    assert from_first[: from_first.index("WAIT.0")].count("MUFU.EX2") >= 0.9 * opcodes.count("MUFU.EX2") > 0


def with_a_split(head_dim):
    feasible = variants(large(head_dim=head_dim), H100, {"polynomial_eighths": 0, "l2_hints": False})
    return [variant for variant in feasible if variant.register_split]


def assert_starts_with_its_entry_count(variant):
    """With fewer, the pool would be smaller than the split assumes, and an increase would wait for ever."""
    binary, (entry, producer, consumer) = build(variant), variant.register_split
    assert binary.registers == entry, variant
    counts = re.findall(r"USETMAXREG\S* (?:\w+, )?(0x\w+)", sass.disassemble(binary.cubin))
    assert sorted(int(count, 16) for count in counts) == [producer, consumer], variant


def test_every_register_split_fits_the_pool_and_is_the_one_that_ptxas_makes():
    examples = {
        (v.consumers, v.blocks_per_sm, v.register_split): v
        for head_dim in (128, 64)
        for v in with_a_split(head_dim)[::-1]
    }
    assert {consumers for consumers, _, _ in examples} == {1, 2, 3}
    for (consumers, blocks, (entry, producer, consumer)), variant in examples.items():
        assert producer + consumers * consumer <= (1 + consumers) * entry
        assert entry * variant.threads * blocks <= REGISTERS_PER_SM
        assert 24 <= producer <= entry <= consumer <= 256 and producer % 8 == consumer % 8 == 0
        assert_starts_with_its_entry_count(variant)


@pytest.mark.parametrize("block_m", [64, 192])
@pytest.mark.parametrize(("head_dims", "width"), [((16,), "block_n"), (range(256, 0, -16), "depth")], ids=["S", "O"])
def test_the_widest_product_fits_the_registers_at_entry(block_m, head_dims, width):
    """ptxas refuses a wgmma whose operands need more than those, whatever setmaxnreg adds later."""
    pools = ([variant for variant in with_a_split(head_dim) if variant.block_m == block_m] for head_dim in head_dims)
    assert_starts_with_its_entry_count(max(next(filter(None, pools)), key=lambda variant: getattr(variant, width)))


@pytest.mark.parametrize(
    ("old", "new"),
    [("wgmma_wait<1>(s);", "wgmma_wait<2>(s);"), ("__launch_bounds__(128 + 128 * CONSUMERS, 1)", "")],
    ids=["serialised products", "ignored setmaxnreg"],
)
def test_a_source_that_draws_a_c75xx_message_has_a_flaw(old, new):
    variant = HOPPER.variant("fp16", 16, block_m=128, block_n=32, overlap=True)
    assert old in variant.source and build(variant).ptxas_warning is None
    assert re.match(
        r"ptxas says \(?C75\d\d", compile_source(variant.source.replace(old, new), H100.target).ptxas_warning
    )
