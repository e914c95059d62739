"""Maps PTX's types to NumPy dtypes."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Vector = NDArray[Any]
Type = np.dtype[Any]

PRED: Type = np.dtype(np.bool_)
UNSIGNED: dict[int, Type] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
SIGNED: dict[int, Type] = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
U8, U16, U32, U64 = UNSIGNED.values()
S32, S64 = SIGNED[4], SIGNED[8]
E4M3: Type = np.dtype(ml_dtypes.float8_e4m3fn)
F16: Type = np.dtype(np.float16)
BF16: Type = np.dtype(ml_dtypes.bfloat16)
F32: Type = np.dtype(np.float32)
F64: Type = np.dtype(np.float64)

INTEGERS = {
    f"{letter}{8 * size}": family[size]
    for letter, family in (("b", UNSIGNED), ("u", UNSIGNED), ("s", SIGNED))
    for size in UNSIGNED
}
FLOATS = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
PAIRS = {"f16x2": F16, "bf16x2": BF16, "f32x2": F32}
# This is the dtype of a register of each type. A packed pair is stored as the bits of both halves.
TYPES = {"pred": PRED, **INTEGERS, **FLOATS, **{name: UNSIGNED[2 * half.itemsize] for name, half in PAIRS.items()}}
# An access of each width is one opaque element, so that a single index moves all of it.
UNITS: dict[int, Type] = {**UNSIGNED, 16: np.dtype("V16"), 32: np.dtype("V32")}

POISON = 0xFF  # a run of these bytes is a NaN in every floating-point type


def poison(count: int, dtype: Type = U8) -> Vector:
    if dtype is PRED:
        return np.ones(count, PRED)
    return np.full(count * dtype.itemsize, POISON, U8).view(dtype)
