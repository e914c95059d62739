"""An export as its user meets it: a header to read, C to compile, and the Python call to compare it with."""

import ctypes
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flashgen.checking.reference import NUMPY_TYPES

STRICT = "-Wall", "-Wextra", "-Wshadow", "-pedantic", "-Werror"
DTYPES = {**NUMPY_TYPES, **{name: np.dtype(name).type for name in ("float64", "int64", "int32", "uint8", "bool")}}
_SCALARS = {"int64_t": ctypes.c_int64, "double": ctypes.c_double, "bool": ctypes.c_bool, "size_t": ctypes.c_size_t}


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def gcc(*arguments):
    run("gcc", "-std=c99", *STRICT, *arguments, "-ldl")


class Declared(NamedTuple):
    """An array, as the header's comment describes it."""

    dtype: type
    shape: str
    strided: bool

    def shape_for(self, args):
        return eval(f"({self.shape},)", {name: getattr(args, name) for name, _ in args._fields_})


class Library:
    """NAME.c through ctypes. All that this knows of it comes from NAME.h."""

    def __init__(self, folder, name):
        header, shared = Path(folder, f"{name}.h").read_text(), Path(folder, f"lib{name}.so")
        gcc(
            "-shared",
            "-fPIC",
            "-fsanitize=undefined",
            "-fsanitize-undefined-trap-on-error",
            "-o",
            shared,
            folder / f"{name}.c",
        )
        self._c, self._name = ctypes.CDLL(str(shared)), name
        self.statuses = re.findall(rf"^  {name.upper()}_(?:ERROR_)?(\w+)", header, re.MULTILINE)

        def structure(fields):
            return type("Structure", (ctypes.Structure,), {"_fields_": fields})

        types = dict(_SCALARS)
        for axes, kind in re.findall(r"typedef struct \{ int64_t (.*); \} (\w+);", header):
            types[kind] = structure([(axis, ctypes.c_int64) for axis in axes.split(", ")])
        body = re.search(rf"typedef struct \{{\n(.*?)\}} {name}_args;", header, re.DOTALL)[1]
        fields = re.findall(r"^  (?:const )?(\w+) (\*?)(\w+);", body, re.MULTILINE)
        self._args = structure([(field, ctypes.c_void_p if star else types[kind]) for kind, star, field in fields])
        self.arrays = {
            field: Declared(DTYPES[element], shape, hasattr(self._args, stride_field(field)))
            for field, element, shape in re.findall(r"\*(\w+);  // (\w+) \((.*?)\)", body)
        }
        self.kernel = ctypes.c_void_p()

    def _function(self, name, result=ctypes.c_int):
        function = getattr(self._c, f"{self._name}_{name}")
        function.restype = result
        return function

    @property
    def error(self):
        return self._function("last_error", ctypes.c_char_p)().decode()

    def call(self, name, *arguments):
        """The status, by name."""
        return self.statuses[self._function(name)(*arguments)]

    def load(self, device=0, cubin=None):
        return self.call("load", ctypes.byref(self.kernel), device, cubin)

    def unload(self):
        self._function("unload", None)(self.kernel)

    def args(self, **fields):
        """With contiguous strides, if the sizes are valid."""
        args = self._function("defaults", self._args)()
        for name, value in fields.items():
            assert hasattr(args, name), name
            setattr(args, name, value)
        self.call("set_contiguous", ctypes.byref(args))
        return args

    def workspace_bytes(self, args):
        nbytes = ctypes.c_size_t()
        status = self.call("workspace_bytes", self.kernel, ctypes.byref(args), ctypes.byref(nbytes))
        return nbytes.value if status == "OK" else status

    def run(self, args, stream=None):
        return self.call("run", self.kernel, ctypes.byref(args), ctypes.c_void_p(stream))


def stride_field(array):
    return "slope_stride" if array == "slopes" else f"{array}_stride"


def made_up(library, args, seed=0):
    """Values for each array. Sequences differ in length, and pages are shuffled."""
    random, values = np.random.default_rng(seed), {}
    for name, array in library.arrays.items():
        values[name] = random.normal(size=array.shape_for(args)).astype(array.dtype)
        if array.dtype is np.bool_:
            values[name] = random.random(values[name].shape) < 0.7
    capacity = getattr(args, "capacity", None)
    if "table" in values:
        capacity = args.table_width * values["k"].shape[1]
        values["table"][...] = random.permutation(args.pages).reshape(args.batch, args.table_width)
    if "q_offsets" in values:
        keys = args.total_k if capacity is None else capacity
        for name, total in ("q_offsets", args.total_q), ("k_offsets", keys):
            values[name][...] = total * np.arange(args.batch + 1) ** 2 // max(args.batch**2, 1)
        values["lengths"][...] = np.maximum(np.diff(values["k_offsets"]) - 1, 0)
    elif "lengths" in values:
        values["lengths"][...] = (capacity - args.appended) // np.arange(1, args.batch + 1)
    return values


def by_keyword(problem, arrays):
    """Those of the arrays that Python takes by keyword, under its names."""
    renamed = {"slopes": "alibi_slopes", "table": "block_table", "new_k": "k", "new_v": "v"}
    renamed |= {"q_offsets": "cu_seqlens_q", "k_offsets": "cu_seqlens_k"}
    renamed |= {"lengths": "seqused_k" if problem.varlen else "cache_seqlens"}
    renamed |= {name: name for name in ("mask", "sinks", "dlse", "q_descale", "k_descale", "v_descale")}
    return {python: arrays[c] for c, python in renamed.items() if c in arrays}


def python_call(kernel, args, values):
    """The arrays that flashgen's own call writes, under the names that C gives them."""
    problem, values = kernel.problem, {name: array.copy() for name, array in values.items()}
    if problem.shared_kv:
        values |= {name: values[name[:-1] + "k"][..., : problem.value_dim] for name in values.keys() & {"v", "new_v"}}
    options = by_keyword(problem, values)
    if problem.varlen:  # C cannot see the offsets, so it plans for the longest that a sequence could be
        options |= {"max_seqlen_q": 2**30, "max_seqlen_k": 2**30}
    if problem.backward:
        tensors = (values[name] for name in ("dout", "q", "k", "v", "o", "lse"))
        gradients = kernel(*tensors, deterministic=args.deterministic, **options)._asdict()
        return {name: array for name, array in gradients.items() if array is not None}
    out, lse = kernel(values["q"], values["k"], values["v"], return_lse=True, **options)
    caches = "" if not problem.kvcache else "k" if problem.shared_kv else "kv"
    return {"o": out, "lse": lse, **{name: values[name] for name in caches}}


def assert_example_gives_pythons_bits(kernel, folder, stem, environment):
    problem, library = kernel.problem, Library(folder, stem)
    gcc("-o", folder / "example", folder / f"{stem}_example.c", folder / f"{stem}.c")

    args = library.args()
    if problem.kvcache:
        args.appended = problem.seqlen_q
    if problem.backward:
        args.deterministic = True
    values = made_up(library, args)
    if problem.mask:
        values["mask"] = values["mask"][:, :1]
    if problem.backward:
        values["lse"] = np.abs(values["lse"]) + 4  # any numbers will do, if they keep the gradients finite
    for name, array in values.items():
        Path(folder, f"{name}.in").write_bytes(array.tobytes())
    printed = run(folder / "example", folder, env=environment)

    expected = python_call(kernel, args, values)
    assert {line.partition(":")[0] for line in printed.splitlines()} == expected.keys()
    for name, array in expected.items():
        assert Path(folder, f"{name}.out").read_bytes() == array.tobytes() != values[name].tobytes(), name
        assert not np.isnan(array.astype(np.float32)).any() and array.astype(np.float32).any(), name
