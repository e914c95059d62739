"""The kernels that turn a mask function into lists of blocks, in the layout of PyTorch's BlockMask."""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from flashgen.arithmetic import ceil_div, refuse
from flashgen.compiler import render
from flashgen.kernels.block_sparse import WARPS
from flashgen.kernels.params import Line, Params, pointer_type, strides_of
from flashgen.launch import MAX_BLOCKS, Launch, Schedule
from flashgen.spec.features import function_feature
from flashgen.spec.functions import UserFunction

BUILDER_NAME = "block_mask"
LISTS = tuple(
    f"{kind}{axis}_{part}" for axis in ("kv", "q") for kind in ("", "full_") for part in ("num_blocks", "indices")
)


class BlockGrid(NamedTuple):
    """The blocks of a mask. The fields have their names in the kernels' Params."""

    batch: int
    heads: int
    seqlen_q: int
    seqlen_k: int
    block_size_q: int
    block_size_kv: int

    @property
    def rows(self) -> int:
        return ceil_div(self.seqlen_q, self.block_size_q)

    @property
    def columns(self) -> int:
        return ceil_div(self.seqlen_k, self.block_size_kv)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of the LISTS."""
        axes = {name: (self.rows, self.columns) if "kv" in name else (self.columns, self.rows) for name in LISTS}
        return {name: (self.batch, self.heads, *axes[name][: 1 + name.endswith("indices")]) for name in LISTS}


@functools.lru_cache(maxsize=256)
def _params(function: UserFunction) -> Params:
    feature = function_feature(function)
    lines = [
        *(Line(pointer_type(arg), arg.name, arg.about) for arg in feature.tensors),
        Line("int*", " ".join(LISTS[:4]), "for each row of blocks"),
        Line("int*", " ".join(LISTS[4:]), "for each column"),
        Line("unsigned char*", "classes", "scratch: the TileClass of each block"),
        Line("int", " ".join((*BlockGrid._fields, "rows", "columns"))),
    ]
    for arg in feature.tensors:
        lines += *strides_of(arg), Line("int", " ".join(arg.dims))
    lines += (Line(scalar.type, scalar.name) for scalar in feature.scalars)
    return Params(tuple(line for line in lines if line.names))


def builder_source(function: UserFunction) -> str:
    spec = SimpleNamespace(functions=(function,), mask_mod=function, backward=False)
    return render("block_mask.cu.jinja", cfg=SimpleNamespace(spec=spec, params=_params(function), warps=WARPS))


def plan_builder(
    function: UserFunction,
    grid: BlockGrid,
    shapes: Mapping[str, Sequence[int]],
    strides: Mapping[str, Sequence[int]],
    numbers: Mapping[str, Any],
) -> Schedule:
    """Returns the launches, given the shape and strides of each array that the function reads, and its numbers."""
    values = {**numbers, **grid._asdict(), "rows": grid.rows, "columns": grid.columns}
    for array in function.arrays:
        for axis, (size, step) in enumerate(zip(shapes[array.name], strides[array.name], strict=True)):
            values |= {f"{array.name}_size{axis}": size, f"{array.name}_stride{axis}": step}
    batch_heads = grid.batch * grid.heads
    blocks = batch_heads * grid.rows * grid.columns
    refuse(blocks > MAX_BLOCKS, "the mask has {} blocks, and may have {}: raise block_size", blocks, MAX_BLOCKS)
    params = _params(function)
    grids = {
        "classify_blocks": ceil_div(blocks, 32),
        "list_blocks": ceil_div(batch_heads * (grid.rows + grid.columns), WARPS),
    }
    launches = (Launch(entry, n, 32 * WARPS, 0, params.buffers, params.scalars(values)) for entry, n in grids.items())
    return Schedule(tuple(launch for launch in launches if launch.blocks), {"classes": blocks})
