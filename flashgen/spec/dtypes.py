"""The table of precisions, and the precision of each part of a call."""

from typing import NamedTuple

from flashgen.errors import ArgumentError
from flashgen.scalars import shown, spelled


class Dtype(NamedTuple):
    itemsize: int
    storage: str  # the dtype of its arrays, as NumPy and PyTorch name it
    spellings: tuple[str, ...]  # the other names that a user may give it
    outputs: tuple[str, ...]  # the precisions that a call chooses between for its output; the first is the default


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
    def of(cls, q: str, kv: str | None = None, out: str | None = None) -> "Dtypes":
        """Returns the precisions of a call. Those that are left out follow from Q's."""
        return cls(q, kv or q, q, out or DTYPES[q].outputs[0])

    @property
    def outputs(self) -> tuple[str, ...]:
        """The precisions in which one binary can write the output."""
        return DTYPES[self.q].outputs if self.out in DTYPES[self.q].outputs else (self.out,)

    @property
    def overrides(self) -> dict[str, str | None]:
        """The fields `kv_dtype` and `out_dtype` of a Problem, which are None where they follow from Q's precision."""
        return {
            "kv_dtype": None if self.kv == self.q else self.kv,
            "out_dtype": None if self.out in DTYPES[self.q].outputs else self.out,
        }


def parse_dtype(dtype: object) -> str:
    """Returns the precision that a name, a NumPy dtype or a PyTorch dtype stands for."""
    if type(dtype) is str and dtype in DTYPES:
        return dtype
    name = spelled(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    if name not in _SPELLINGS:
        raise ArgumentError(f"dtype {shown(name)} is not supported: use fp16, bf16, tf32, fp32 or fp8 (e4m3)")
    return _SPELLINGS[name]


def parse_dtypes(dtype: object, kv_dtype: object = None, out_dtype: object = None) -> Dtypes:
    """Returns the precisions of a call, or raises ArgumentError if no kernel combines them."""
    q = parse_dtype(dtype)
    dtypes = Dtypes.of(q, *(None if other is None else parse_dtype(other) for other in (kv_dtype, out_dtype)))
    if dtypes.kv != q and (dtypes.kv != "fp8" or ITEMSIZE[q] != 2):
        raise ArgumentError(f"kv_dtype is {dtypes.kv} and dtype is {q}: they differ only as fp8 under fp16 or bf16")
    if dtypes.out not in (outputs := dict.fromkeys((*DTYPES[q].outputs, "fp32"))):
        raise ArgumentError(f"out_dtype is {dtypes.out} and dtype is {q}: use {' or '.join(outputs)}")
    return dtypes


def storage_of(dtype: str) -> str:
    """Returns NumPy's name for a precision. Any other element type, such as int32, already has that name."""
    return DTYPES[dtype].storage if dtype in DTYPES else dtype
