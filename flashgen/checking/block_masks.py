"""The correctness check of the kernels that build a block mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.correctness import run_guarded
from flashgen.checking.inputs import Case, FeatureInputs, Inputs
from flashgen.checking.layout import Guarded
from flashgen.checking.reference import logits_of
from flashgen.checking.sparsity import EMPTY, FULL, PARTIAL, block_lists
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import KernelError
from flashgen.kernels.block_mask import LISTS, BlockGrid, plan_builder
from flashgen.problem import Problem
from flashgen.spec.functions import UserFunction

# The first has over 32 blocks in each row and column. The second has more keys in a block than a warp takes at once.
_GRIDS = BlockGrid(2, 2, 67, 104, 2, 3), BlockGrid(1, 3, 75, 290, 22, 140)
_CLASS_NAMES = "empty", "partial", "full"


def check_builder(device: Device, binary: Binary, function: UserFunction) -> float:
    """Raises KernelError unless the lists are exactly those of the function's float64 value. Returns the error, 0."""
    for grid in _GRIDS:
        batch, heads, queries, keys = grid[:4]
        problem = Problem(batch=batch, heads=heads, seqlen_q=queries, seqlen_k=keys, head_dim=1, mask_mod=function)
        features = FeatureInputs(1, tile=grid.block_size_kv, tile_rows=grid.block_size_q)
        inputs = Case("normal", problem, 1.0, features=features).inputs()
        lists = _build(device, binary, function, grid, inputs)
        classes = _classes_listed(lists, grid)
        _require_classes(classes, inputs, grid)
        by_row, by_column = block_lists(classes), block_lists(classes.swapaxes(2, 3))
        for name, wanted in (by_row | {name.replace("kv", "q"): x for name, x in by_column.items()}).items():
            if not np.array_equal(lists[name], wanted):
                raise KernelError(f"wrong result: {name} does not list the blocks in order ({grid})")
    return 0.0


def _build(
    device: Device, binary: Binary, function: UserFunction, grid: BlockGrid, inputs: Inputs
) -> dict[str, NDArray[Any]]:
    arrays = {array.name: Guarded.holding(inputs.arrays[array.name], gap=3) for array in function.arrays}
    shapes, strides = {name: x.values.shape for name, x in arrays.items()}, {n: x.strides for n, x in arrays.items()}
    schedule = plan_builder(function, grid, shapes, strides, inputs.scalars)
    buffers = arrays | {name: Guarded.holding(np.full(shape, -1, np.int32)) for name, shape in grid.shapes.items()}
    run_guarded(device, binary, schedule, buffers)
    return {name: buffers[name].take_values(name) for name in LISTS}


def _classes_listed(lists: dict[str, NDArray[Any]], grid: BlockGrid) -> NDArray[Any]:
    classes, columns = np.full(grid.shapes["kv_indices"], EMPTY), np.arange(grid.columns)
    for kind, prefix in (PARTIAL, "kv"), (FULL, "full_kv"):
        used = np.where(columns < lists[f"{prefix}_num_blocks"][..., None], lists[f"{prefix}_indices"], -1)
        classes[(used[..., None] == columns).any(axis=-2)] = kind
    return classes


def _require_classes(classes: NDArray[Any], inputs: Inputs, grid: BlockGrid) -> None:
    """Where rounding decides a score, a block may have the class of either outcome."""
    for b, h in np.ndindex(grid.batch, grid.heads):
        logits = logits_of(inputs.problem, inputs.head(b, h), "fp32")
        shown = logits.values > -np.inf
        least, most = (_classes_of(x[:, :-1], grid) for x in (shown & ~logits.doubtful, shown))
        if len(wrong := np.argwhere((classes[b, h] < least) | (classes[b, h] > most))):
            m, n = wrong[0]
            found, wanted = _CLASS_NAMES[classes[b, h, m, n]], _CLASS_NAMES[least[m, n]]
            raise KernelError(
                f"wrong result: block ({m}, {n}) of batch {b}, head {h} is {found}, not {wanted} ({grid})"
            )


def _classes_of(shown: NDArray[np.bool_], grid: BlockGrid) -> NDArray[Any]:
    """What lies past an end counts as hidden."""
    padded = np.zeros((grid.rows * grid.block_size_q, grid.columns * grid.block_size_kv), bool)
    padded[: grid.seqlen_q, : grid.seqlen_k] = shown
    blocks = padded.reshape(grid.rows, grid.block_size_q, grid.columns, grid.block_size_kv)
    return np.asarray(blocks.any(axis=(1, 3)).astype(int) + blocks.all(axis=(1, 3)))
