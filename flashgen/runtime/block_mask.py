"""Block masks: lists of the blocks of scores that are partly or wholly visible, and building them on the device."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flashgen.cache import Cache
from flashgen.cache.problem_files import helpers_entry
from flashgen.checking import Worker
from flashgen.compiler import Binary
from flashgen.devices import Device, default_device_name, device_name
from flashgen.errors import ArgumentError, CacheError
from flashgen.forks import fork_guard
from flashgen.kernels.block_mask import BUILDER_NAME, LISTS, BlockGrid, builder_source, plan_builder
from flashgen.runtime.arrays import TensorDesc, library_of
from flashgen.runtime.copy_check import require_checked_builder
from flashgen.runtime.dispatch import default_cache, device_for
from flashgen.runtime.execution import run_on_gpu, run_on_host
from flashgen.runtime.prepared import PreparedCall, place_uploads
from flashgen.runtime.problem_log import record
from flashgen.runtime.request import Request, spoken
from flashgen.runtime.strict import not_built
from flashgen.runtime.torch_internals import DYNAMO_MODULE
from flashgen.runtime.views import element_strides
from flashgen.runtime.watching import function_arguments
from flashgen.scalars import shown, whole
from flashgen.spec.functions import MAX_INDEX, UserFunction

MaskMod = Callable[..., Any]


class BlockMask:
    """Lists of the blocks of scores that attention computes. The attributes are those of PyTorch's BlockMask.

    Row m of `kv_indices` names `kv_num_blocks[..., m]` partial blocks of keys for block m of the queries, and
    `mask_mod` decides each of their scores. The `full_` lists name blocks that are wholly visible. Any other block is
    hidden. The lists are int32 arrays of (batch, heads, query blocks) and (batch, heads, query blocks, any width), in
    which a batch or heads of 1 broadcasts. `block_size` is one number, or those of the queries and of the keys.

    The `q_` lists are the same by column. Only `block_mask` fills them, for PyTorch: flashgen does not read them.
    """

    q_num_blocks: Any = None
    q_indices: Any = None
    full_q_num_blocks: Any = None
    full_q_indices: Any = None

    def __init__(
        self,
        kv_num_blocks: Any,
        kv_indices: Any,
        full_kv_num_blocks: Any = None,
        full_kv_indices: Any = None,
        *,
        seq_lengths: tuple[int, int],
        block_size: int | tuple[int, int] = 128,
        mask_mod: MaskMod | None = None,
    ) -> None:
        self.kv_num_blocks, self.kv_indices = kv_num_blocks, kv_indices
        self.full_kv_num_blocks, self.full_kv_indices = full_kv_num_blocks, full_kv_indices
        self.seq_lengths = _pair("seq_lengths", seq_lengths, 0)
        self.BLOCK_SIZE = _pair("block_size", block_size, 1)
        self.mask_mod = mask_mod

    def __repr__(self) -> str:
        shape = *getattr(self.kv_num_blocks, "shape", ())[:2], *self.seq_lengths
        return f"<BlockMask {shape} in blocks of {self.BLOCK_SIZE[0]} x {self.BLOCK_SIZE[1]}>"


def block_mask(
    mask_mod: MaskMod,
    batch: int | None,
    heads: int | None,
    seqlen_q: int,
    seqlen_k: int,
    *,
    block_size: int | tuple[int, int] = 128,
    like: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> BlockMask:
    """Finds which blocks of scores a mask function hides, so that calls with `block_mask=` need not do that again.

    It runs on the device without waiting for it, and its memory grows with the blocks. Build the mask again when an
    array or a number that the function reads has changed. A mask that is built in a captured graph is one of its
    results, so keep it while the graph is replayed.

    Args:
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)`, which is true where a query sees a key.
        batch, heads: None stands for 1, which broadcasts. An axis that the function does not read also has length 1.
        block_size: one number, or those of the queries and of the keys.
        like: any array, such as q. The lists are of its library and on its device. By default they lie beside the
            function's GPU arrays, or else on the GPU of `device` if PyTorch or CuPy is imported, or else on the host.
        device, stream: as in `attention`.
    """
    if DYNAMO_MODULE in sys.modules and (compiler := sys.modules["torch"].compiler).is_dynamo_compiling():
        options = {"block_size": block_size, "like": like, "device": device, "stream": stream}
        return compiler.disable(block_mask)(mask_mod, batch, heads, seqlen_q, seqlen_k, **options)  # type: ignore[no-any-return]
    sizes = {"batch": batch, "heads": heads}
    batch, heads = (1 if size is None else _size(name, size, 0) for name, size in sizes.items())
    lengths = _size("seqlen_q", seqlen_q, 0), _size("seqlen_k", seqlen_k, 0)
    blocks = _pair("block_size", block_size, 1)
    values = function_arguments("mask_mod", mask_mod, getattr(like, "device", None))
    function = values.pop("mask_mod")
    grid = BlockGrid(batch if function.reads("b") else 1, heads if function.reads("h") else 1, *lengths, *blocks)

    like = _default_like([values[array.name] for array in function.arrays], device) if like is None else like
    arguments = {"like": like, "stream": stream, **values}
    request = Request(arguments, "like")
    prepared = _prepare(function, grid, request, device_for(request.gpu, device))
    lists = (run_on_host if request.gpu is None else run_on_gpu)(prepared, request, arguments, False)

    mask = BlockMask(*lists[:4], seq_lengths=lengths, block_size=blocks, mask_mod=mask_mod)
    mask.q_num_blocks, mask.q_indices, mask.full_q_num_blocks, mask.full_q_indices = lists[4:]
    return mask


def _size(name: str, value: Any, least: int) -> int:
    if not least <= (size := whole(name, value)) <= MAX_INDEX:
        raise ArgumentError(f"{name} is {shown(size)}: it must be from {least} to {MAX_INDEX}")
    return size


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise ArgumentError(f"{name} is {shown(value)}: pass one number, or those of the queries and of the keys")
    return _size(name, pair[0], least), _size(name, pair[1], least)


def _default_like(arrays: list[Any], device: str | None) -> Any:
    for array in arrays:
        if library_of(spoken("mask_array0"), array).gpu(spoken("mask_array0"), array) is not None:
            return array
    kind, _, index = device_name(default_device_name() if device is None else device).partition(":")
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if kind == "cuda" and torch and torch.cuda.is_available():
        return torch.empty(0, device="cuda" if device is None else f"cuda:{index}")
    if kind == "cuda" and cupy:
        with cupy.cuda.Device(None if device is None else int(index)):
            return cupy.empty(0)
    return arrays[0] if arrays else np.empty(0)


@functools.lru_cache(maxsize=64)
def _binary(function: UserFunction, device: Device, cache: Cache) -> Binary:
    try:
        return cache.build(builder_source(function), device.gpu.target, BUILDER_NAME)
    except CacheError:
        raise not_built("built kernel to make this block mask", helpers_entry(function), device.gpu, cache) from None


@fork_guard()
def _prepare(function: UserFunction, grid: BlockGrid, request: Request, device: Device) -> PreparedCall:
    forms: Mapping[str, TensorDesc] = request.forms
    shapes = {name: form.shape for name, form in forms.items()}
    strides = {name: element_strides(spoken(name), form) for name, form in forms.items()}
    schedule = plan_builder(function, grid, shapes, strides, request.options)

    cache = default_cache()
    binary = _binary(function, device, cache)
    record(helpers_entry(function))
    with Worker(device.name) as worker:
        require_checked_builder(
            device, cache, None if device.is_capturing(request.stream) else worker, binary, function
        )
    run = schedule.bind(functools.partial(device.bind, binary), [*request.arrays, *LISTS, *request.host_arrays])
    uploads, scratch_bytes = place_uploads(request.host_arrays, forms, schedule.scratch_bytes)
    lists = {name: TensorDesc.compact(shape, "int32") for name, shape in grid.shapes.items()}
    return PreparedCall(device, False, lists, None, (), uploads, scratch_bytes, run)
