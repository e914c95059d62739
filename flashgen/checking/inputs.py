"""The inputs of the correctness check. Plain normal values hide most faults, so each recipe exposes some."""

import functools
import math
import zlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.arithmetic import ceil_div
from flashgen.checking.captured.search import invent
from flashgen.checking.captured.tiles import TileGoal
from flashgen.checking.reference import NUMPY_TYPES, Head, largest, rounded
from flashgen.checking.sparsity import FULL, PARTIAL, block_lists, random_classes, tiled_keeps
from flashgen.problem import Problem
from flashgen.spec.features import DESCALES, FEATURE_ARGS

Recipe = Literal[
    "normal", "peaked", "outlier", "rising", "falling", "shifted", "far", "huge", "needle", "varied", "haystack",
    "offset", "positive",
]  # fmt: skip

RAMP = 200  # of scaled score: its exponential overflows fp32
SHIFT = -120  # its exponential is below the smallest normal float
FAR_SHIFT = -(2**17)  # of raw score: below any finite stand-in for -inf that fp16 holds
FAINT_SINK = -(2.0**20)  # below every recipe's scores
MASK_AXES = "bhqk"
_PER_HEAD = [name for name, arg in FEATURE_ARGS.items() if arg.dims == ("batch", "heads")]


class FeatureInputs(NamedTuple):
    """The form of the arrays that a class's features take. Those of features that it lacks are ignored."""

    strength: float = 0  # of slopes, sinks and biases; at 0 no feature changes the result, and the recipe does its work
    mask_axes: str = "k"  # those of "bhqk" that do not broadcast, outermost first
    narrow_bias: bool = False  # of the inputs' type, where that has 16 bits
    each_batch: bool = True  # whether slopes and descales have a batch axis
    fp8_out: Literal["bf16", "fp16"] = "bf16"
    tile: int = 1  # the keys that a key-padding mask treats alike
    lengths_array: bool = False  # whether a ragged call is given `seqused_k`
    appended: int = 0
    spare_rows: int = 0  # of packed Q, past the last offset
    tile_rows: int = 1  # the queries of a tile
    tiled_mask: bool = False  # whether a dense mask has empty and full tiles
    aligned_mask: bool = False  # whether its rows can be loaded as vectors
    block_size: tuple[int, int] = (128, 128)  # of block lists, which broadcast along the axes that a mask would
    full_lists: bool = True
    goal: TileGoal | None = None  # for the values that `mask_mod` captures


class Backward(NamedTuple):
    """What only a backward case has."""

    tile: int = 1  # the queries in one step
    splits: int = 1
    deterministic: bool = False
    dlse: bool = False  # whether the LSE has a gradient
    gain: float = 1.0  # of dO and that gradient


@dataclass(frozen=True)
class Inputs:
    """One call's values, wherever they may lie. Rows past a varlen call's last offset are one more sequence."""

    problem: Problem
    scale: float
    q: list[NDArray[Any]]  # for each sequence: (rows, heads, dim), rounded to the precision
    k: list[NDArray[Any]]
    v: list[NDArray[Any]]
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)  # of features, by buffer name; length 1 broadcasts
    value_scale: float = 1.0
    scalars: dict[str, Any] = field(default_factory=dict)  # of the user's functions, and the block sizes
    whole_dmask: bool = False  # whether the gradient of a bias has every axis, even where the bias broadcasts

    def head(self, batch: int, head: int) -> Head:
        q, kv = self.q[batch][:, head], head // self.problem.spec.group
        plain = Head(q, self.k[batch][:, kv], self.v[batch][:, kv], np.arange(len(q)), len(q), self.scale)
        return with_features(plain._replace(value_scale=self.value_scale), self.arrays | self.scalars, batch, head, kv)


def with_features(plain: Head, arrays: dict[str, Any], batch: int, head: int, kv_head: int) -> Head:
    """Returns the head with its part of each feature's array."""

    def pick(name: str, index: int, absent: Any) -> Any:
        array = arrays.get(name)
        return absent if array is None else array[batch % len(array), index % array.shape[1]]

    q_descale, k_descale, v_descale = (float(pick(name, kv_head, 1)) for name in DESCALES)
    return plain._replace(
        scale=plain.scale * q_descale * k_descale,
        value_scale=plain.value_scale * v_descale,
        mask=pick("mask", head, None),
        arrays={name: float(pick(name, head, 0)) for name in _PER_HEAD if name in arrays},
        sink=float(pick("sinks", head, -math.inf)),
        batch=batch,
        head=head,
        values=arrays,
    )


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    problem: Problem
    scale: float
    heads_first: bool = False  # whether Q and V lie as (batch, heads, seq, dim); K and O then lie the other way
    sm_margin: int = 0
    features: FeatureInputs = FeatureInputs()  # noqa: RUF009
    uneven: tuple[tuple[int, int], ...] = ()  # each sequence's queries and keys, if they are not the problem's
    backward: Backward = Backward()  # noqa: RUF009

    def __str__(self) -> str:
        parts = [str(self.problem)]
        if self.uneven:
            parts.append("sequences " + " ".join(f"{queries}x{keys}" for queries, keys in self.uneven))
        if self.problem.mask:
            parts.append(f"mask axes {self.features.mask_axes}")
        if self.problem.block_mask:
            parts.append("blocks of {}x{}".format(*self.features.block_size))
        if self.problem.backward:
            parts.append(f"splits {self.backward.splits}")
            parts += [name for name in ("deterministic", "dlse") if getattr(self.backward, name)]
        return f"{self.recipe} inputs ({', '.join(parts)}, scale {self.scale:.3g}, seed {self.seed})"

    @property
    def seed(self) -> int:
        return zlib.crc32(f"{self.recipe} {self.problem}".encode())

    @property
    def lengths(self) -> tuple[tuple[int, int], ...]:
        """Each sequence's queries and keys. A negative count of keys is an idle slot."""
        return self.uneven or ((self.problem.seqlen_q, self.problem.seqlen_k),) * self.problem.batch

    def inputs(self) -> Inputs:
        return _with_captured_values(self) if self.problem.spec.functions else self._own_inputs()

    def _own_inputs(self) -> Inputs:
        """Returns everything but what the user's functions capture."""
        problem, random = self.problem, np.random.default_rng(self.seed)
        dtypes = problem.spec.dtypes
        dense = list(map(rounded, self._tensors(random), (dtypes.q, dtypes.kv, dtypes.kv)))
        if problem.shared_kv:
            dense[2] = dense[1][..., : problem.value_dim]
        q = [rows[:queries] for rows, (queries, _) in zip(dense[0], self.lengths, strict=True)]
        k, v = ([rows[: max(keys, 0)] for rows, (_, keys) in zip(x, self.lengths, strict=True)] for x in dense[1:])
        if problem.varlen and self.features.spare_rows:
            q.append(np.zeros((self.features.spare_rows, *q[0].shape[1:]), q[0].dtype))
            k.append(k[0][:0])
            v.append(v[0][:0])
        value_scale = 0.75 if dtypes.kv == "fp8" and self.features.strength else 1.0
        arrays = _feature_arrays(problem, self.features, random)
        scalars = dict(zip(("block_size_q", "block_size_kv"), self.features.block_size, strict=True))
        return Inputs(problem, self.scale, q, k, v, arrays, value_scale, scalars, self.backward.deterministic)

    def _tensors(self, random: np.random.Generator) -> list[NDArray[Any]]:
        """Returns Q, K and V as (batch, seq, heads, dim)."""
        problem, kv_dtype = self.problem, self.problem.spec.dtypes.kv
        q = random.standard_normal((problem.batch, problem.seqlen_q, problem.heads, problem.head_dim))
        keys = problem.batch, problem.seqlen_k, problem.kv_heads
        k, v = (random.standard_normal((*keys, dim)) for dim in (problem.head_dim, problem.value_dim))
        ramp = np.linspace(0, RAMP, problem.seqlen_k)[:, None]

        def add_to_scores(amount: NDArray[Any] | float) -> None:
            """Uses the last channel to add `amount` to the raw scores."""
            q[..., -1] = factor = 256 if kv_dtype == "fp8" else 64
            k[..., -1] = amount / factor

        match self.recipe:
            case "peaked":
                q *= 8
            case "outlier":
                for x in (q, k, v):
                    x += 10 * random.standard_normal(x.shape) * (random.random(x.shape) < 0.001)
            case "rising" | "falling":
                add_to_scores((ramp if self.recipe == "rising" else ramp[::-1]) / self.scale)
            case "shifted":
                add_to_scores(SHIFT / self.scale)
            case "far":
                add_to_scores(FAR_SHIFT)
            case "huge":
                q, k = (min(4096, largest(NUMPY_TYPES[kv_dtype]) / 8) * (1 + np.abs(x)) for x in (q, k))
            case "needle":  # row i looks for key -i, so the last key and every tile edge near it decide some row
                chosen = -np.arange(problem.seqlen_q)[::-1] - 1
                chosen[::5] = random.integers(problem.seqlen_k, size=len(chosen[::5]))
                chosen[0] = 0
                q = 3 * np.repeat(k[:, chosen % problem.seqlen_k], problem.spec.group, axis=2)
            case "varied":
                # A zero query has exact scores, so even in FP8 its LSE counts the keys. The others tell them apart.
                turn = np.arange(problem.seqlen_q)[:, None] + np.arange(problem.heads)
                q *= np.array([1, 0, 3])[turn % 3, None]
            case "offset":  # dP and delta nearly cancel
                v += 32
            case "haystack":
                _haystack(q, k, v, self.scale)
            case "positive":  # scores between 0 and 1, for a function such as a logarithm
                q, k = (random.uniform(0.2, 1, (*x.shape[:-1], 1)) * random.uniform(0.5, 1, x.shape) for x in (q, k))
                q *= 0.5 / (problem.head_dim * (self.scale or 1))
        return [q, k, v]


@functools.lru_cache(maxsize=32)  # a search checks many kernels that have the same tiles
def _with_captured_values(case: Case) -> Inputs:
    """Returns a case's inputs with values for its functions. If no values bring its scores into the domain of
    `score_mod`, it takes milder scores."""
    problem, features, tries = case.problem, case.features, []
    for recipe in dict.fromkeys((case.recipe, "normal", "positive")):
        inputs = replace(case, recipe=recipe)._own_inputs()
        heads = [inputs.head(b, h) for b, h in np.ndindex(problem.batch, problem.heads)]
        tile = features.tile_rows, features.tile
        found = invent(problem, heads, tile, np.random.default_rng(case.seed), bool(features.strength), features.goal)
        inputs = replace(inputs, arrays=inputs.arrays | found.arrays, scalars=inputs.scalars | found.scalars)
        tries.append((found.undefined, inputs))
        if not found.undefined:
            break
    return min(tries, key=lambda tried: tried[0])[1]


def _haystack(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], scale: float) -> None:
    """Puts a large key near each end, so that a loop in either direction meets one first, and small ones between.

    The first query weighs all alike, and a coarse sum that holds a large value loses every small one. The others give
    the small keys weights of 2^-11, which e4m3 holds only when they are scaled, and the last channel shows only those.
    """
    great = [0, -q.shape[1]]
    q[...] = k[...] = 0
    q[:, 1:, :, 0] = 8
    k[:, great, :, 0] = 11 * math.log(2) / (8 * scale)
    v[...] = 15 / 512 / 2 ** (np.arange(v.shape[-1]) % 2)
    v[:, great] = 256
    v[:, great, :, -1] *= v.shape[-1] == 1


def _feature_arrays(problem: Problem, features: FeatureInputs, random: np.random.Generator) -> dict[str, NDArray[Any]]:
    batch, strength = problem.batch if features.each_batch else 1, features.strength

    def distinct(low: float, high: float, *shape: int) -> NDArray[Any]:
        """Returns values that are as far apart as they can be, in random order."""
        return random.permutation(np.geomspace(high, low, math.prod(shape))).reshape(shape).astype(np.float32)

    arrays = {}
    if problem.mask:
        arrays["mask"] = _mask(problem, features, random)
    if problem.alibi:  # at strength 1 the farthest key still counts
        arrays["alibi_slopes"] = strength / problem.seqlen_k * distinct(0.5, 4, batch, problem.heads)
    if problem.sinks:  # at strength 1 they weigh about as much as the keys
        arrays["sinks"] = strength * distinct(2, 5, 1, problem.heads) + np.float32(0 if strength else FAINT_SINK)
    if problem.spec.dtypes.kv == "fp8" and strength:
        for name in DESCALES:
            arrays[name] = distinct(0.6, 1.4, batch, problem.kv_heads)
        arrays[DESCALES[features.each_batch]][-1, -1] *= -1
        if not features.each_batch:
            arrays["v_descale"] = distinct(0.6, 1.4, problem.batch, 1)
    if problem.dropout:
        arrays["seed"] = random.integers(-(2**63), 2**63, 1)
    if problem.block_mask:
        arrays |= _block_lists(problem, features, random)
    return arrays


def _block_lists(problem: Problem, features: FeatureInputs, random: np.random.Generator) -> dict[str, NDArray[Any]]:
    outer = problem.batch if "b" in features.mask_axes else 1, problem.heads if "h" in features.mask_axes else 1
    shape = *outer, *map(ceil_div, (problem.seqlen_q, problem.seqlen_k), features.block_size)
    classes = random_classes(shape, random) if features.strength else random.choice([PARTIAL, FULL], shape)
    if features.full_lists:
        return dict(block_lists(classes, random))
    lists = block_lists(np.minimum(classes, PARTIAL), random)
    return {name: values for name, values in lists.items() if not name.startswith("full")}


def _mask(problem: Problem, features: FeatureInputs, random: np.random.Generator) -> NDArray[Any]:
    sizes = problem.batch, problem.heads, problem.seqlen_q, problem.seqlen_k
    shape = tuple(size if axis in features.mask_axes else 1 for axis, size in zip(MASK_AXES, sizes, strict=True))
    keeps = random.random(shape) >= (0.25 if features.strength else 0)
    special_rows = features.strength and shape[2] > 8 and not features.tiled_mask
    if features.tiled_mask:
        keeps = tiled_keeps(shape, (features.tile_rows, features.tile), random)
    elif special_rows:
        keeps[:, :, 3] = False
        keeps[:, :, 4] = np.arange(shape[3]) == shape[3] // 2  # the first tile that it visits is wholly hidden
    elif features.strength and shape[2] == 1:
        batch, head, _, key = np.indices(shape)
        tile, place = np.divmod(key, features.tile)
        specs: list[Any] = [True, False, keeps, place == features.tile - 1, place == 0, False]
        keeps = np.choose((tile + 3 * batch + head + 1) % len(specs), specs)
    if problem.mask == "bool":
        return np.asarray(keeps * random.choice(np.array([1, 1, 2, 128], np.uint8), shape))

    narrow = features.narrow_bias and problem.dtype in ("fp16", "bf16")
    dtype = NUMPY_TYPES[problem.dtype if narrow else "fp32"]
    bias = features.strength * random.standard_normal(shape)
    if special_rows:  # models pad with the lowest finite number, and it is a number like any other
        bias[:, :, 5] = bias[:, :, 6, ::2] = -largest(dtype)
        bias[:, :, 7, shape[3] // 2] = largest(dtype)
    return np.asarray(np.where(keeps, bias, -np.inf).astype(np.float32).astype(dtype))
