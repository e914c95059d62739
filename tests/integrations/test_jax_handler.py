"""The FFI's structs against jaxlib's header, and the CUDA handler on the stand-in driver, with XLA's call frame."""

import _thread
import ctypes
import functools
import json
import operator
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import pytest

from flashgen import attention, attention_backward
from flashgen.integrations.jax import ffi
from flashgen.integrations.jax.handlers import HANDLERS
from flashgen.runtime.selection import REGISTRY
from tests.runtime import exact
from tests.runtime.cases import EMULATED, assert_same
from tests.standin import on_standin
from tests.standin.arrays import Array, Block, new_stream, upload, using

STRUCTS = ffi.STRUCTS


def test_the_structs_are_those_of_the_header():
    facts = [f"XLA_FFI_Error_Code_{name} == {code}" for name, code in ffi.ERROR_CODES.items()]
    facts += [f"XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION}"]
    facts += ["XLA_FFI_API_MAJOR == {} && XLA_FFI_API_MINOR >= {}".format(*ffi.API_VERSION)]
    for name, struct in STRUCTS.items():
        for field, _ in struct._fields_:
            own = getattr(struct, field)
            facts += [f"offsetof(XLA_FFI_{name}, {field}) == {own.offset}"]
            facts += [f"sizeof(((XLA_FFI_{name}*)0)->{field}) == {own.size}"]
        if name.endswith("_Args"):  # XLA refuses arguments that are shorter than it expects
            facts += [f"XLA_FFI_{name}_STRUCT_SIZE <= {ctypes.sizeof(struct)}"]
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    command = ["gcc", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Lowered(NamedTuple):
    attribute: bytes
    operands: list  # the place of each among the function's arguments
    results: list


def lowered(function, *arrays):
    """Returns the one custom call that JAX makes of the function for CUDA."""
    traced = jax.jit(function).trace(*arrays)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    ((operands, quoted),) = re.findall(r'custom_call @flashgen\((.*?)\).*?call = "(.*?)"', text)
    attribute = re.sub(
        rb"\\([0-9A-F]{2}|\\)", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), quoted.encode()
    )
    return Lowered(attribute, [*map(int, re.findall(r"%arg(\d+)", operands))], jax.tree.leaves(traced.out_info))


class Xla:
    """XLA's side of the interface. Its allocator reuses memory in the order of its stream."""

    def __init__(self, stream=None, full=False):
        self.stream, self.full, self.scratch, self.allocations, self.errors = stream, full, {}, 0, {}
        names = [name for name, kind in STRUCTS["Api"]._fields_ if kind is ffi.CFunction]
        served = {name: self._function(name[8:]) for name in names if hasattr(self, name[8:])}
        self.api = STRUCTS["Api"](**served)

    def _function(self, name):
        return ffi.CFunction(lambda address: getattr(self, name)(STRUCTS[f"{name}_Args"].from_address(address)))

    def Error_Create(self, args):
        self.errors[handle := max(self.errors, default=0) + 1] = args.errc, args.message
        return handle

    def Error_GetMessage(self, args):
        args.message = self.errors[args.error][1]

    def Error_Destroy(self, args):
        del self.errors[args.error]

    def Stream_Get(self, args):
        args.stream = self.stream.handle

    def DeviceOrdinal_Get(self, args):
        args.device_ordinal = self.stream.context.index

    def DeviceMemory_Allocate(self, args):
        if self.full or args.alignment > 16:
            return self.Error_Create(STRUCTS["Error_Create_Args"](message=b"Out of memory", errc=8))
        block = Block(args.size + 16, self.stream)
        args.data, self.allocations = block.address + 16, self.allocations + 1
        self.scratch[args.data, args.size] = block

    def DeviceMemory_Free(self, args):
        del self.scratch[args.data, args.size]

    def frame(self, attribute=b"", operands=(), results=()):
        def pointers(structs):
            return (ctypes.POINTER(type(structs[0])) * len(structs))(*map(ctypes.pointer, structs)) if structs else None

        frame = STRUCTS["CallFrame"](api=ctypes.addressof(self.api), stage=3)
        frame.text = ctypes.create_string_buffer(attribute + b"no null ends a span")
        frame.attrs.attrs = pointers([STRUCTS["ByteSpan"](ctypes.addressof(frame.text), len(attribute))])
        frame.args.size, frame.rets.size = len(operands), len(results)
        frame.args.args, frame.rets.rets = (
            pointers([STRUCTS["Buffer"](data=array.address) for array in arrays]) for arrays in (operands, results)
        )
        return frame

    def run(self, call, arrays):
        """Queues the inputs and the call, from a thread that has no context. Returns the results and any error."""
        gpu = self.stream.context.index
        with using(self.stream):
            operands = upload(Array, [arrays[place] for place in call.operands], gpu)
            results = [Array.allocate(result.shape, result.dtype, gpu) for result in call.results]
        frame = self.frame(call.attribute, operands, results)
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(HANDLERS["CUDA"], ctypes.addressof(frame)).result()
        assert not self.scratch
        return results, error and self.errors.pop(error)


def test_the_handler_gives_its_version_and_stays_out_of_command_buffers():
    xla, metadata = Xla(), STRUCTS["Metadata"](traits=1)
    extension, frame = STRUCTS["Metadata_Extension"](metadata=ctypes.pointer(metadata)), xla.frame()
    extension.extension_base.type = ffi.METADATA_EXTENSION
    frame.extension_start = ctypes.pointer(extension.extension_base)
    assert ffi.as_handler(None)(ctypes.addressof(frame)) is None
    assert (metadata.api_version.major_version, metadata.api_version.minor_version, metadata.traits) == (0, 3, 0)


def test_an_interrupt_that_is_pending_when_xla_calls_becomes_its_error(request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores the signal
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, usual))
    xla, runs = Xla(), []
    frame, handler = xla.frame(b"text"), ffi.as_handler(lambda execution: runs.append(execution.attribute))
    call = functools.partial(handler, ctypes.addressof(frame))
    before, _, error, after = map(operator.call, [call, _thread.interrupt_main, call, call])  # no Python runs between
    assert (before, xla.errors[error][0], after, runs) == (None, ffi.ERROR_CODES["CANCELLED"], None, [b"text"] * 2)


@on_standin()
def test_both_passes_run_on_xlas_stream_and_gpu_with_its_memory():
    xla, other = Xla(new_stream(1)), Xla(new_stream(0))
    q, k, v, dout = (
        exact.normal(2, 5, heads, 16, dtype=np.float32, seed=seed) for seed, heads in enumerate((4, 2, 2, 4))
    )
    forward = functools.partial(attention, causal=True, return_lse=True)
    backward = functools.partial(attention_backward, causal=True, deterministic=True)
    saved = forward(q, k, v, device=EMULATED)
    for function, arrays in (forward, (q, k, v)), (backward, (dout, q, k, v, *saved)):
        call, expected = lowered(function, *arrays), jax.tree.leaves(function(*arrays, device=EMULATED))
        for runtime in xla, other, xla:
            done = runtime.stream.done
            results, error = runtime.run(call, arrays)
            assert error is None and runtime.stream.done == done  # nothing has waited for the stream
            for result, values in zip(results, expected, strict=True):
                assert_same(result.read(runtime.stream), values)
    assert xla.allocations == 2 and not xla.stream.context.default_stream.pending

    xla.full = True
    _, (code, message) = xla.run(call, arrays)
    assert code == ffi.ERROR_CODES["RESOURCE_EXHAUSTED"] and not xla.errors
    assert re.search(rb"flashgen.*Out of memory; the call needs [\d,]+ bytes of scratch", message)


@pytest.mark.slow
@on_standin(gpu="h100", sms=4, verify=True)
def test_the_first_use_is_checked_from_xlas_thread():
    q = exact.normal(1, 5, 2, 64)
    xla, call = Xla(new_stream(1)), lowered(attention, q, q, q)
    call = call._replace(results=[*call.results, np.empty((1, 2, 5), np.float32)])
    results, error = xla.run(call, (q, q, q))
    assert error is None
    exact.assert_close([result.read(xla.stream) for result in results], exact.batched(q, q, q))
    assert [verdict.passed for verdict in REGISTRY.verdicts.values()] == [True]


@pytest.mark.slow
@on_standin()
def test_small_arrays_and_the_seed_are_read_on_the_gpu():
    def attend(q, sinks, table, seed, **device):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score * 0.5 + table[kv_idx]

        return attention(q, q, q, sinks=sinks, score_mod=score_mod, dropout=0.5, seed=seed, return_lse=True, **device)

    arrays = exact.normal(1, 5, 2, 16), exact.normal(2, dtype=exact.BF16), exact.normal(5)
    call = lowered(attend, *arrays, np.int32(7))
    names = json.loads(call.attribute)[2]
    given = dict.fromkeys("qkv", arrays[0]) | {"sinks": arrays[1], "score_array0": arrays[2], "seed": np.uint32([7, 0])}
    xla = Xla(new_stream())
    results, error = xla.run(call._replace(operands=names), given)
    assert error is None and not xla.stream.done
    for result, values in zip(results, attend(*arrays, 7, device=EMULATED), strict=True):
        assert_same(result.read(xla.stream), values)
