"""Random values for the arrays and numbers that a function captures, of the kinds that real functions have."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.reference import NUMPY_TYPES
from flashgen.spec.expr import KV_IDX, LANE, Q_IDX, B, Expr, H, nodes
from flashgen.spec.functions import CapturedArray, CapturedScalar, UserFunction

Values = dict[str, Any]

NODE_BUDGET = 3000  # about the most nodes that one search evaluates
MAX_ELEMENTS = 2**16  # of one array; an index past its end reads its last element


def stored_as(values: Any, dtype: str) -> NDArray[Any]:
    """Returns an array in the type that a TensorArg names."""
    return np.array(values, NUMPY_TYPES.get(dtype, dtype), order="C")


class Proposals:
    """Draws values for one function. `extents` has the count of each index, and `tile` a tile's queries and keys."""

    def __init__(
        self, function: UserFunction, extents: Mapping[Expr, int], tile: tuple[int, int], random: np.random.Generator
    ) -> None:
        self.function, self._extents, self.tile, self._random = function, extents, tile, random
        self.length = max(extents[Q_IDX], extents[KV_IDX])
        self._order = nodes(function.expr)

    def draw(self, captured: CapturedArray | CapturedScalar) -> Any:
        if isinstance(captured, CapturedArray):
            return self._array(captured)
        example = self.function.examples[captured.name]
        return self._integer(example) if captured.type == "int" else float(np.float32(self._float(example)))

    def first(self) -> Values:
        """Returns new arrays and the traced numbers."""
        return {**self.function.examples, **{array.name: self.draw(array) for array in self.function.arrays}}

    def change(self, captured: CapturedArray | CapturedScalar) -> Values:
        """Returns a new value for this one, and half of the time for some others too."""
        function = self.function
        others = [self.pick(*function.arrays, *function.scalars) for _ in range(self._random.geometric(0.5) - 1)]
        return {name: x for one in (*others, captured) for name, x in self.with_alike(one, self.draw(one)).items()}

    def with_alike(self, one: CapturedArray | CapturedScalar, value: Any) -> Values:
        """Numbers that were traced with one value often stand for one variable, so they mostly change together."""
        if isinstance(one, CapturedArray) or self._random.random() >= 0.7:
            return {one.name: value}
        examples = self.function.examples
        traced = one.type, examples[one.name]
        return {x.name: value for x in self.function.scalars if (x.type, examples[x.name]) == traced}

    def pick(self, *choices: Any) -> Any:
        return choices[self._random.integers(len(choices))]

    def _integer(self, example: int) -> int:
        random, length = self._random, self.length
        at_edge = self.pick(*self.tile) * random.integers(1, 3) + random.integers(-2, 2)
        small, within = random.integers(1, 9), random.integers(length) + 1
        shrunk = example >> max(example.bit_length() - int(random.integers(2, length.bit_length() + 3)), 0)
        return int(self.pick(example, shrunk, shrunk, small, -small, within, -within, at_edge, 2 * length, 0, 1))

    def _float(self, example: float) -> float:
        random = self._random
        size = 2 ** random.uniform(*self.pick((-2, 2), (-12, 12)))
        near = math.copysign(size, example)
        return float(self.pick(example, example / (1 + size), near, near, -near, near / self.length, 1, 0))

    def _array(self, array: CapturedArray) -> NDArray[Any]:
        shape = [self._size(array, axis) for axis in range(array.ndim)]
        while math.prod(shape) > MAX_ELEMENTS:
            shape[int(np.argmax(shape))] = max(shape) * 3 // 4
        shares = self._pattern(shape)
        if array.type == "bool":
            return stored_as(shares < self.pick(0.02, 0.25, 0.5, 0.75, 1), array.dtype)
        if array.type == "float":
            size = self.pick(1, 2, 4, 2 ** self._random.uniform(-8, 8), 4 / self.length, self.length)
            low = self.pick(-1, -1, 0.25, 0)
            return stored_as(self.pick(1, 1, -1) * min(size, 2**14) * (low + (1 - low) * shares), array.dtype)
        high = self.pick(2, 3, 5, 17, self.length // 4 + 2, self.length + 2)
        low, limits = self.pick(0, 0, 1, -1, -high), np.iinfo(array.dtype)
        return stored_as(np.clip(np.floor(low + (high - low) * shares), limits.min, limits.max), array.dtype)

    def _size(self, array: CapturedArray, axis: int) -> int:
        """Returns an axis's length. Where the graph shows how far its index goes, it is often a little too short."""
        indices = [node.args[axis] for node in self._order if node.op == "gather" and node.name == array.name]
        example = int(self.function.examples[array.name][axis])
        if LANE in indices:
            return example
        if all(index in (B, H) for index in indices):
            return max(map(self._extents.__getitem__, indices))
        if all(index in self._extents for index in indices):
            return max(max(map(self._extents.__getitem__, indices)) - int(self.pick(0, 1, 3)), 1)
        return int(self.pick(min(example, 4 * self.length), 5, 19, self.length, max(2 * self.length - 4, 1)))

    def _pattern(self, shape: list[int]) -> NDArray[Any]:
        """Returns numbers from 0 to 1: independent, or in runs as labels are, and perhaps rising as offsets are."""
        random, run = self._random, self.pick(1, 1, 3.3, 1.3 * max(self.tile), 0, 0)

        def places(size: int) -> NDArray[Any]:
            if size <= 8:
                return np.arange(size)
            if run:
                return np.asarray((np.arange(size) + random.random() * run) // run, int)
            tile, count = self.pick(*self.tile), random.integers(1, 4)  # a few runs, which end beside a tile's edge
            ends = tile * random.integers(size // tile + 1, size=count) + random.choice([-1, 1], count)
            return np.searchsorted(np.sort(ends), np.arange(size), "right")

        coarse = list(map(places, shape))
        shares = np.asarray(random.random([each[-1] + 1 for each in coarse]))
        if shape and random.random() < 0.4:
            shares = np.sort(shares, axis=int(np.argmax(shape)))
        return np.asarray(shares[np.ix_(*coarse)])
