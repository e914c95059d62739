"""Figures about a kernel that need no GPU. None of them is a speed."""

import collections
from typing import Any

from flashgen.arithmetic import ceil_div
from flashgen.checking.backward.inputs import given_for
from flashgen.checking.correctness import run_backward_case, run_case
from flashgen.checking.forward_cases import problem_of, tile_tokens
from flashgen.checking.inputs import Case
from flashgen.compiler import Binary, sass
from flashgen.devices import Launcher
from flashgen.devices.emulated import EmulatedDevice
from flashgen.gpus import KIB
from flashgen.kernels import Variant
from flashgen.kernels.tma_variant import TmaVariant
from flashgen.launch import Launch


class _ConflictCounter(EmulatedDevice):
    """An emulated device that keeps the main kernel's bank conflicts, whatever is launched after it."""

    conflicts = 0

    def bind(self, binary: Binary, launch: Launch) -> Launcher:
        launcher = super().bind(binary, launch)

        def counted(*arguments: int) -> None:
            launcher(*arguments)
            assert self.stats is not None
            self.conflicts = sum(self.stats.bank_conflicts.values())

        return counted if launch.entry.startswith("attention_") else launcher


def loop_bank_conflicts(variant: Variant, binary: Binary) -> int:
    """Returns the extra shared-memory wavefronts of one unmasked step of the main loop, counted on the emulator."""
    device, spec, m, n = _ConflictCounter("emu", variant.gpu), variant.spec, variant.block_m, variant.block_n
    counts = []
    for tiles in (1, 2):
        if spec.backward:
            queries = (tiles + spec.causal * ceil_div(n, m)) * m
            problem = problem_of(spec, seqlen_q=queries, seqlen_k=n, causal=spec.causal and "top_left")
            inputs = (case := Case("normal", problem, 1.0)).inputs()
            run_backward_case(device, variant, binary, case, inputs, given_for(case, inputs))
        else:
            sizes = {"heads": variant.packed_heads, "seqlen_q": tile_tokens(variant), "seqlen_k": m + tiles * n}
            case = Case("normal", problem_of(spec, **sizes), 1.0)
            run_case(device, variant, binary, case, case.inputs())
        counts.append(device.conflicts)
    return counts[1] - counts[0]


def _producer_instructions(variant: Variant, listing: str) -> int | None:
    """Returns what each loading warp executes for one block of keys, if a single loop loads all of its K and V."""
    if not isinstance(variant, TmaVariant):
        return None
    loop, tiles = sass.producer_loop(listing), variant.loaded_layouts
    if variant.gathers_kv:
        row_bytes = (variant.width + variant.value_width * (not variant.spec.shared_kv)) * variant.kv_itemsize
        whole = sass.copied_bytes(loop) * variant.loader_threads >= variant.block_n * row_bytes
    else:
        boxes = sum(tile.row_bytes // tile.panel for tile in tiles) * variant.block_n // variant.cluster
        rows_at_once = variant.box_rows * variant.kv_loader_threads // 32
        whole = sum(opcode.startswith("UTMALDG") for opcode in loop) * rows_at_once >= boxes
    return len(loop) if whole else None


def loop_instructions(variant: Variant, binary: Binary) -> dict[str, Any] | None:
    """Returns the instructions that a thread executes in one step, or None for a kernel without tensor cores.

    The step is one that a causal mask, a window or block sparsity leaves whole. Any other `mask` has a value for every
    score. With tensor memory, the thread is one that does the softmax.
    """
    spec = variant.spec
    mask_bytes = variant.scores_per_thread if spec.mask == "bool" and not spec.dense_mask else 0
    # A block-sparse backward pass has one loop, in which only a partial tile takes the mask's branch.
    loading = not (variant.block_sparse and spec.backward) or spec.mask == "bias" or bool(spec.added_gradients)
    listing = sass.disassemble(binary.cubin, encodings=True)
    if not (path := (sass.softmax_path if variant.tensor_memory else sass.main_path)(listing, mask_bytes, loading)):
        return None
    opcodes = [instruction.opcode for instruction in path]
    # A backward pass reads two words of tensor memory for each score: S and dP.
    scores = sass.tensor_memory_words(opcodes) // (1 + spec.backward) or variant.scores_per_thread
    warp_bytes = 32 * sass.copied_bytes(opcodes)
    return {
        "instructions": len(path),
        "per_score": round(len(path) / scores, 2),
        "mufu_per_score": round(sum(opcode.startswith("MUFU") for opcode in opcodes) / scores, 2),
        "per_kib_copied": round(len(path) * KIB / warp_bytes, 1) if warp_bytes else None,
        "producer_instructions": _producer_instructions(variant, listing),
        "stall_cycles": sum(instruction.stall for instruction in path),
        "mix": dict(collections.Counter(opcode.partition(".")[0] for opcode in opcodes).most_common()),
    }
