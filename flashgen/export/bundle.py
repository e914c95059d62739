"""The files of one export."""

import re
import struct

from flashgen.compiler import Binary, render
from flashgen.compiler.nvrtc import nvrtc_version
from flashgen.devices.tensor_maps import LARGE_TENSOR_BIT, MAP_BYTES, SMALL_TENSOR_BYTES, has_small_tensor_bug
from flashgen.errors import ArgumentError
from flashgen.export.arguments import Arguments
from flashgen.export.arrays import ELEMENT_BYTES, MAX_STRIDE, Arrays, CArray
from flashgen.export.launcher import CFunction, addressable
from flashgen.export.program import factor
from flashgen.export.symbols import HUGE
from flashgen.kernels import Variant
from flashgen.launch import SCRATCH_ALIGNMENT
from flashgen.problem import Problem
from flashgen.scalars import shown
from flashgen.version import __version__

MAX_NAME = 64
_KEYWORDS = """auto bool break case char const continue default do double else enum extern false float for goto if
inline int long register restrict return short signed sizeof static struct switch true typedef union unsigned void
volatile while"""
# NAME.h would hide a system header from all that links to the library, and CMake keeps some targets for itself.
_TAKEN = """alloca assert complex ctype cuda cuda_runtime dlfcn endian errno features fenv inttypes limits locale math
memory pthread sched setjmp signal stdarg stdbool stddef stdint stdio stdlib string strings time unistd wchar wctype
all clean debug dl edit_cache general help install optimized package package_source preinstall rebuild_cache test"""


def check_name(name: str) -> None:
    remedy = "give a name such as my_attn"
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name in _KEYWORDS.split():
        raise ArgumentError(
            f"--name is {shown(name)}, and it must be a C identifier that starts with a letter: {remedy}"
        )
    if len(name) > MAX_NAME or name in _TAKEN.split():
        why = f"is longer than {MAX_NAME}" if len(name) > MAX_NAME else "is taken by a system header or by CMake"
        raise ArgumentError(f"--name is {shown(name)}, which {why}: {remedy}")


def bundle(name: str, variant: Variant, problem: Problem, binary: Binary, copies: Binary) -> dict[str, bytes]:
    """Returns each file's bytes, by name. `copies` has the kernels that append rows and serve empty problems."""
    arguments = Arguments(variant, problem)
    arguments.check_together()
    arrays = Arrays(arguments)
    attend, clear = CFunction(variant, problem, filled=True), CFunction(variant, problem, filled=False)
    steps = *attend.steps, *clear.steps
    values = {
        "name": name,
        "NAME": name.upper(),
        "cfg": variant,
        "problem": problem,
        "arguments": arguments,
        "arrays": arrays,
        "attend": attend,
        "clear": clear,
        "addressable": addressable(variant),
        "entries": {step.launch.entry: step for step in steps},
        "has_maps": any(step.maps for step in steps),
        "has_dependents": any(step.dependent is not False for step in steps),
        "struct_types": {step.params.type: step.params for step in steps},
        "stride_types": {x.stride_type: x.stride_axes for x in arrays.values() if x.stride_type},
        "cubins": {"attention_cubin": _words(binary.cubin), "copy_cubin": _words(copies.cubin)},
        "shape": _shape,
        "element_count": _element_count,
        "itemsize": ELEMENT_BYTES,
        "version": __version__,
        "cuda_major": nvrtc_version()[0],
        "scratch_alignment": SCRATCH_ALIGNMENT,
        "map_bytes": MAP_BYTES,
        "small_tensor_bytes": SMALL_TENSOR_BYTES if has_small_tensor_bug(variant.gpu.capability) else None,
        "large_tensor_bit": LARGE_TENSOR_BIT,
        "max_stride": MAX_STRIDE,
        "huge": HUGE,
    }
    templates = {
        f"{name}.h": "header.h",
        f"{name}.c": "launcher.c",
        f"{name}_driver.h": "driver.h",
        f"{name}_cubins.h": "cubins.h",
        f"{name}_example.c": "example.c",
        f"{name}.flashgen.cmake": "targets.cmake",
        "CMakeLists.txt": "CMakeLists.txt",
    }
    return {
        f"{name}.cu": binary.source.encode(),
        f"{name}.cubin": binary.cubin,
        f"{name}_copy.cu": copies.source.encode(),
        **{file: render(f"export/{template}.jinja", **values).encode() for file, template in templates.items()},
    }


def _words(cubin: bytes) -> list[str]:
    """Returns the cubin as 64-bit words, which keep it aligned and compile much faster than bytes."""
    return [hex(word) for (word,) in struct.iter_unpack("<Q", cubin + bytes(-len(cubin) % 8))]


def _shape(array: CArray) -> str:
    """Returns the array's shape for a comment in the header."""
    sizes = (factor(size).strip("()").replace("a->", "") for size in array.full_shape)
    return ", ".join(sizes) or "1"


def _element_count(array: CArray) -> str:
    """Returns the C expression for the size of an array whose outermost axis has the longest stride."""
    return (
        f"{factor(array.shape[0])} * {array.strides[0]}" if array.axes else " * ".join(map(factor, array.shape or (1,)))
    )
