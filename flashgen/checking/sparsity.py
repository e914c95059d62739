"""Dense masks and block lists that have empty, partial and full tiles, and what such lists mean."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

EMPTY, PARTIAL, FULL = range(3)
_LISTS = {PARTIAL: ("kv_num_blocks", "kv_indices"), FULL: ("full_kv_num_blocks", "full_kv_indices")}
_WILD_BLOCKS = -1, 2**31 - 1


def tiled_keeps(shape: tuple[int, ...], tile: tuple[int, int], random: np.random.Generator) -> NDArray[np.bool_]:
    """Returns a mask whose tiles are empty, full, random, or one corner short of empty or of full."""
    rows, keys = (np.arange(length) for length in shape[2:])
    tiles = *shape[:2], rows[-1] // tile[0] + 1, keys[-1] // tile[1] + 1
    own = ..., rows[:, None] // tile[0], keys // tile[1]
    kind = random.permutation(np.resize([2, 0, 1, 3, 4, 0, 1], np.prod(tiles))).reshape(tiles)[own]
    last_row, last_key = (
        np.minimum((x // size + 1) * size, len(x)) - 1 for x, size in zip((rows, keys), tile, strict=True)
    )
    corner = rows[:, None] == np.where(random.random(tiles)[own] < 0.5, last_row[:, None], own[1] * tile[0])
    corner &= keys == np.where(random.random(tiles)[own] < 0.5, last_key, own[2] * tile[1])
    kinds: list[Any] = [False, True, random.random(shape) < 0.75, corner, ~corner]
    return np.asarray(np.choose(kind, kinds))


def random_classes(shape: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
    """Returns a class for each block, in equal numbers. With three rows of blocks or more, one row is empty."""
    classes = random.permutation(np.resize([PARTIAL, FULL, EMPTY], np.prod(shape))).reshape(shape)
    if shape[2] > 2:
        classes[-1, -1, 1] = EMPTY
    return classes


def block_lists(classes: NDArray[Any], random: np.random.Generator | None = None) -> dict[str, NDArray[np.int32]]:
    """Returns the lists of these classes. With `random` they are shuffled, and some unused entries name no block."""
    lists: dict[str, NDArray[np.int32]] = {}
    for kind, (counts, indices) in _LISTS.items():
        unlisted = classes != kind
        order = np.argsort(unlisted + (random.random(classes.shape) if random else 0), kind="stable")
        if random:
            wild = np.take_along_axis(unlisted, order, -1) & (random.random(order.shape) < 0.3)
            order = np.where(wild, random.choice(_WILD_BLOCKS, order.shape), order)
        lists |= {counts: (~unlisted).sum(axis=-1).astype(np.int32), indices: order.astype(np.int32)}
    return lists


def listed_class(values: Mapping[str, Any], batch: int, head: int, rows: Any, keys: Any) -> NDArray[Any]:
    """Returns the class that the lists give each score of one head. The rows and keys broadcast."""
    block_rows, blocks = rows // values["block_size_q"], keys // values["block_size_kv"]
    classes = np.full((values["kv_indices"].shape[2], np.max(blocks, initial=0) + 1), EMPTY, np.int8)
    for kind, names in _LISTS.items():
        if names[0] in values:
            counts, indices = (x[batch % len(x), head % x.shape[1]] for x in map(values.__getitem__, names))
            used = (np.arange(indices.shape[1]) < counts[:, None]) & (indices >= 0) & (indices < classes.shape[1])
            classes[np.nonzero(used)[0], indices[used]] = kind
    return np.asarray(classes[block_rows, blocks])
