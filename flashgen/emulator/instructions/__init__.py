"""Implements the instructions, with one module for each group. Importing a module registers its instructions."""

from flashgen.emulator.instructions import (  # noqa: F401
    access,
    async_copy,
    atomic,
    barrier,
    bits,
    cache_hints,
    cluster,
    compare,
    convert,
    floating,
    integer,
    matrix,
    mbarrier,
    move,
    tensor_copy,
    tensor_memory,
    tensor_product,
    warp,
    warpgroup,
)
from flashgen.emulator.instructions.table import InstructionForm, lookup

__all__ = ["InstructionForm", "lookup"]
