"""Tests each MMA, copy, barrier and atomic instruction of the templates, and those of functions, in a tiny kernel.

Without a GPU the correctness check trusts the emulator, so an instruction on which the GPU and the emulator disagree
explains a wrong kernel.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.layout import POISON
from flashgen.checking.reference import NUMPY_TYPES
from flashgen.compiler import Binary, render
from flashgen.devices import Device
from flashgen.devices.emulated import EmulatedDevice
from flashgen.doctor.finding import Finding
from flashgen.launch import Launch, TensorMap

SEED = 1
INPUT_BYTES = SHARED_BYTES = 2**15
COUNTER_BYTES = 8
COLUMNS = 120
TOLERANCE = 0.5  # every result is a whole number that even the 14 bits of an FP8 sum hold exactly


@dataclass(frozen=True)
class InstructionProbe:
    """Describes one probe. `template` is under templates/probes/, and reads this object as `form`."""

    name: str
    template: str
    inputs: str | None = None  # the input precision of arithmetic with fp32 results; None if data is only moved
    threads: int = 32
    capabilities: range = range(75, 1000)
    words: int = 4  # 32-bit words in each thread's result
    blocks: int = 1
    clustered: bool = True  # whether the blocks form one cluster
    swizzle: int = 0  # in bytes
    itemsize: int = 2  # the element size of the tensor map

    @property
    def opcode(self) -> str:
        return self.name.partition(",")[0]

    @property
    def hinted(self) -> bool:
        return _HINT in self.opcode

    @property
    def tensor_map(self) -> TensorMap | None:
        """Returns a map of a tensor that ends inside the tile. The tile has 16 rows, each as wide as the swizzle."""
        row, columns = self.swizzle, self.swizzle // self.itemsize
        ragged = columns - 16 // self.itemsize
        box = columns, 16 // self.blocks, 1, 1
        if self.template == "tma_load":  # heads lie closer together than rows
            return TensorMap(self.itemsize, (columns + ragged, 11, 3, 2), (6 * row, 2 * row, 66 * row), box, row)
        if self.template == "tma_store":
            return TensorMap(self.itemsize, (ragged, 11, 1, 1), (row, row, row), box, row)
        return None

    @property
    def source(self) -> str:
        lines = render(f"probes/{self.template}.cu.jinja", form=self).splitlines()
        return "".join(f"{part}\n" for line in lines for part in _wrapped(line))


def _wrapped(line: str) -> Iterator[str]:
    """Breaks a long line of CUDA at a space, or else inside an opcode. A comment or a string goes on as another."""
    indent = line[: len(line) - len(line.lstrip())]
    while len(line) > COLUMNS:
        cut = line.rfind(" ", COLUMNS // 3, COLUMNS - 1) + 1 or line.rindex(".", COLUMNS // 3, COLUMNS - 1)
        head, rest = line[:cut], line[cut:]
        in_comment, in_string = "//" in head, "//" not in head and head.count('"') % 2
        yield f'{head}"' if in_string else head.removesuffix("// ").rstrip()
        line = indent + ("// " if in_comment else '    "' if in_string else "    ") + rest
    yield line


_HINT = ".L2::cache_hint"
_FROM_AMPERE = range(80, 1000)
_FROM_ADA = range(89, 1000)
_HOPPER = range(90, 91)
_from_hopper = functools.partial(InstructionProbe, capabilities=range(90, 120))  # sm_120 runs only `mma`
_blackwell = functools.partial(InstructionProbe, threads=128, capabilities=range(100, 120))
_LOAD_AND_MAX = "tcgen05.ld.red.sync.aligned.32x32b.x32.max.NaN.f32"
_TMA_LOAD = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
_BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
_BULK_ADD = "cp.reduce.async.bulk.global.shared::cta.bulk_group{}.add.f32"
_TMA_STORE = "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"


def _swizzled_probes(swizzle: int, precision: str) -> Iterator[InstructionProbe]:
    def form(name: str, template: str, **fields: Any) -> InstructionProbe:
        return _from_hopper(f"{name}, {swizzle}-byte swizzle", template, swizzle=swizzle, **fields)

    def product(columns: int, operands: str, template: str, inputs: str = precision) -> InstructionProbe:
        kind, depth = ("e4m3", 32) if inputs == "fp8" else (inputs.replace("fp", "f"), 16)
        name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind}, {operands}"
        return form(name, template, inputs=inputs, threads=128, words=columns // 2, capabilities=_HOPPER)

    yield form(_TMA_LOAD, "tma_load", threads=swizzle)  # a thread for each 16 bytes of the tile
    yield form(f"{_TMA_LOAD}, 1-byte elements", "tma_load", threads=swizzle, itemsize=1)
    yield form(f"{_TMA_LOAD}.multicast::cluster", "tma_load", threads=swizzle, blocks=2)
    yield form(_TMA_STORE, "tma_store", threads=swizzle)
    yield product(32, "A and B in shared memory", "wgmma_shared", "fp8")
    yield product(32, "A in registers", "wgmma_registers", "fp8")
    yield product(32, "A and B in shared memory", "wgmma_shared")
    if swizzle == 128:
        yield product(32, "A and B from cp.async.mbarrier.arrive.noinc", "wgmma_shared")
        yield from (product(32, "A transposed", "wgmma_transposed", inputs) for inputs in ("fp16", "bf16"))
    yield product(swizzle, "A in registers, B transposed", "wgmma_registers")
    yield product(swizzle, "A in shared memory, B transposed", "wgmma_transposed")
    yield product(swizzle, "A and B transposed", "wgmma_transposed")


def _tcgen05_products(swizzle: int, precision: str, blocks: int = 1) -> Iterator[InstructionProbe]:
    def product(operands: str, inputs: str = precision) -> InstructionProbe:
        kind, itemsize = ("f8f6f4", 1) if inputs == "fp8" else ("f16", 2)
        name = f"tcgen05.mma.cta_group::{blocks}.kind::{kind}, {inputs}, {operands}, {swizzle}-byte swizzle"
        columns = 2 * swizzle // itemsize if "B transposed" in operands else 32  # a transposed B has two panels
        return _blackwell(name, "tcgen05_product", inputs, words=columns, blocks=blocks, swizzle=swizzle)

    for inputs in (precision, "fp8"):
        yield product("A and B in shared memory", inputs)
        yield product("A in tensor memory, B transposed", inputs)
    if blocks == 1:
        yield product("A and B transposed")
    if (blocks, swizzle) == (1, 128):
        yield product("A negated")
        yield product("A and B from cp.async.mbarrier.arrive.noinc")


# Each probe comes after the probes of the instructions that it relies on.
INSTRUCTION_PROBES = (
    InstructionProbe("ld.global.nc.v4, st.shared.v4, ld.shared.v4", "vector_copy"),
    InstructionProbe("ld.global.nc.u8, .s8, .u16, .s16", "narrow_load"),
    InstructionProbe("div.full.f32", "approximate", "fp32"),
    InstructionProbe("sqrt.approx.f32", "approximate", "fp32"),
    InstructionProbe("bar.warp.sync", "barrier"),
    InstructionProbe("bar.sync", "barrier", threads=128),
    InstructionProbe("shfl.sync.bfly.b32", "shuffle"),
    InstructionProbe("shfl.sync.up.b32", "shuffle"),
    InstructionProbe("shfl.sync.idx.b32", "broadcast"),
    InstructionProbe("vote.sync.any.pred", "vote"),
    InstructionProbe("vote.sync.ballot.b32", "ballot"),
    InstructionProbe("atom.global.add.u32", "atomic", threads=64),
    InstructionProbe("atom.global.inc.u32", "wrapping_counter"),
    InstructionProbe("ld.acquire.gpu.global.s32, red.release.gpu.global.max.s32", "turns", blocks=8, clustered=False),
    InstructionProbe("red.global.add.f32", "float_atomic", "fp32", threads=64),
    InstructionProbe("red.global.add.v4.f32", "float_atomic", "fp32", threads=64, capabilities=range(90, 1000)),
    InstructionProbe("cp.async.cg.shared.global", "cp_async", capabilities=_FROM_AMPERE),
    InstructionProbe("cp.async.ca.shared.global", "cp_async_word", capabilities=_FROM_AMPERE),
    InstructionProbe("ldmatrix.sync.aligned.m8n8.x4.shared.b16", "ldmatrix"),
    InstructionProbe("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", "ldmatrix"),
    InstructionProbe("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", "mma", "fp16", capabilities=range(75, 80)),
    InstructionProbe("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "mma", "fp16", capabilities=_FROM_AMPERE),
    InstructionProbe("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "mma", "bf16", capabilities=_FROM_AMPERE),
    InstructionProbe("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "mma", "tf32", capabilities=_FROM_AMPERE),
    InstructionProbe("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", "mma", "fp8", capabilities=_FROM_ADA),
    InstructionProbe("cvt.rn.satfinite.e4m3x2.f32", "round_to_e4m3", capabilities=_FROM_ADA),
    InstructionProbe("cvt.rn.f16x2.e4m3x2", "widen_e4m3", capabilities=_FROM_ADA),
    InstructionProbe("set.eq.u32.f16x2", "compare_pairs"),
    InstructionProbe("griddepcontrol.launch_dependents, .wait", "dependent_launch", capabilities=range(90, 1000)),
    _from_hopper("elect.sync", "elect"),
    _from_hopper("stmatrix.sync.aligned.m8n8.x4.shared.b16", "stmatrix"),
    _from_hopper("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16", "stmatrix"),
    _from_hopper("bar.arrive, bar.sync with a thread count", "named_barrier", threads=256),
    _from_hopper("setmaxnreg", "setmaxnreg", threads=384),
    _from_hopper("mbarrier.arrive.shared::cta.b64, mbarrier.try_wait.parity", "mbarrier", threads=64),
    _from_hopper("barrier.cluster", "cluster_barrier", blocks=2),
    _from_hopper("mbarrier.arrive.shared::cluster.b64", "remote_arrive", threads=64, blocks=2),
    _from_hopper(_BULK_LOAD, "bulk_load"),
    _from_hopper(_BULK_LOAD + _HINT, "bulk_load"),
    _from_hopper(_BULK_ADD.format(""), "bulk_add", "fp32"),
    _from_hopper(_BULK_ADD.format(_HINT), "bulk_add", "fp32"),
    _from_hopper(_TMA_LOAD + _HINT, "tma_load", threads=128, swizzle=128),
    _from_hopper(f"{_TMA_LOAD}.multicast::cluster{_HINT}", "tma_load", threads=128, swizzle=128, blocks=2),
    *_swizzled_probes(128, "bf16"),
    *_swizzled_probes(64, "fp16"),
    *_swizzled_probes(32, "fp16"),
    *(_blackwell(f"{name}.f32x2", "float_pairs", "fp32") for name in ("add.rn", "mul.rn", "fma.rn")),
    _blackwell("max.NaN.f32, three inputs", "largest_of_three", "fp32"),
    _blackwell("tcgen05.ld.sync.aligned.32x32b.x32.b32, with alloc, st and dealloc", "tcgen05_load", words=32),
    _blackwell("tcgen05.ld.sync.aligned.16x256b.x4.b32", "tcgen05_load", words=16),
    _blackwell("tcgen05.st.sync.aligned.16x128b.x4.b32", "tcgen05_store", words=32),
    _blackwell(_LOAD_AND_MAX, "tcgen05_load", "fp32", words=33, capabilities=range(103, 120)),
    *_tcgen05_products(128, "bf16"),
    *_tcgen05_products(64, "fp16"),
    *_tcgen05_products(32, "fp16"),
    *_tcgen05_products(128, "bf16", blocks=2),
)


def compare(device: Device, form: InstructionProbe, binary: Binary) -> Finding:
    """Runs the probe on the device and on the emulator, and compares the results."""
    actual, emulated = (run(executor, form, binary) for executor in (device, EmulatedDevice("emu", device.gpu)))
    ratios = np.nan_to_num(np.abs(actual - emulated) / TOLERANCE, nan=np.inf, posinf=np.inf)
    first = int((ratios > 1).argmax())
    thread, word = divmod(first, form.words)
    where = f": word {word} of thread {thread} is {actual[first]:.10g}, and {emulated[first]:.10g} on the emulator"
    return Finding.of_ratio(form.name, float(ratios.max()), SEED, where)


def run(device: Device, form: InstructionProbe, binary: Binary) -> NDArray[np.float64]:
    inputs = _inputs(form.inputs)
    out = np.empty(form.words * form.threads * form.blocks, np.float32 if form.inputs else np.uint32)
    source, target, counter = (device.allocate(nbytes) for nbytes in (inputs.nbytes, out.nbytes, COUNTER_BYTES))
    device.upload(source, inputs)
    device.fill(target, np.uint8(POISON), out.nbytes)
    buffers, maps = {"in": source, "out": target, "counters": counter}, (form.tensor_map,) if form.tensor_map else ()
    if maps:
        buffers = {"map": target if form.template == "tma_store" else source, **buffers}
    launch = Launch("probe", form.blocks, form.threads, SHARED_BYTES, tuple(buffers), (), maps, COUNTER_BYTES)
    followers = [replace(launch, zeroed_bytes=0, dependent=True)] if form.template == "dependent_launch" else []
    for launcher in [device.bind(binary, each) for each in (launch, *followers)]:  # bound first, so that they overlap
        launcher(0, *buffers.values())
    device.download(target, out)
    for address in (source, target, counter):
        device.free(address)
    return out.astype(np.float64)


def _inputs(precision: str | None) -> NDArray[Any]:
    random = np.random.default_rng(SEED)
    if precision is None:
        return random.integers(256, size=INPUT_BYTES, dtype=np.uint8)
    dtype = np.dtype(NUMPY_TYPES[precision])
    values: NDArray[Any] = random.integers(-15, 16, INPUT_BYTES // dtype.itemsize).astype(dtype)
    return values.view(np.uint8)
