"""The table of precisions, and the precision of each part of a call."""

from typing import NamedTuple

from flashgen.errors import ArgumentError
from flashgen.scalars import shown, spelled


class Dtype(NamedTuple):
    itemsize: int
    storage: str  # the dtype of its arrays, as NumPy and PyTorch name it
    spellings: tuple[str, ...]  # the other names that a user may give it
    outputs: tuple[str, ...]  # the precisions that the output can have for such inputs; the first is the default


DTYPES = {
    "fp16": Dtype(2, "float16", ("f16", "float16", "half"), ("fp16",)),
    "bf16": Dtype(2, "bfloat16", ("bfloat16",), ("bf16",)),
    "tf32": Dtype(4, "float32", ("tfloat32", "tensorfloat32"), ("fp32",)),
    "fp32": Dtype(4, "float32", ("f32", "float32", "float", "single"), ("fp32",)),
    "fp8": Dtype(1, "float8_e4m3fn", ("e4m3", "float8_e4m3fn"), ("bf16", "fp16")),
}
ITEMSIZE = {name: dtype.itemsize for name, dtype in DTYPES.items()}
PRECISIONS = {dtype.storage: name for name, dtype in DTYPES.items()}  # by array dtype; float32 is fp32 and not tf32
_SPELLINGS = {spelling: name for name, dtype in DTYPES.items() for spelling in (name, *dtype.spellings)}


class Dtypes(NamedTuple):
    """The precisions of Q, of K and V, of the GEMMs' operands, and of the output."""

    q: str
    kv: str
    mma: str
    out: str

    @classmethod
    def of(cls, dtype: str) -> "Dtypes":
        """Returns the precisions of a call whose Q, K and V are all of this one."""
        return cls(dtype, dtype, dtype, DTYPES[dtype].outputs[0])


def parse_dtype(dtype: object) -> str:
    """Returns the precision that a name, a NumPy dtype or a PyTorch dtype stands for."""
    name = spelled(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    if name not in _SPELLINGS:
        raise ArgumentError(f"dtype {shown(name)} is not supported: use fp16, bf16, tf32, fp32 or fp8 (e4m3)")
    return _SPELLINGS[name]


def storage_of(dtype: str) -> str:
    """Returns NumPy's name for a precision. Any other element type, such as int32, already has that name."""
    return DTYPES[dtype].storage if dtype in DTYPES else dtype
