"""The launches of one call: the append, the attention kernels, and copies of what those cannot address in place."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from flashgen.arithmetic import round_up
from flashgen.cache import Cache
from flashgen.devices import Device, Launcher
from flashgen.kernels import Call, HeadStrides, MaskStrides, Strides
from flashgen.kernels.append import plan_append
from flashgen.kernels.copy import View, plan_copy, plan_sum_for_sinks
from flashgen.launch import Launch, Schedule
from flashgen.runtime.arrays.base import ALIGNMENT, Form, compact_strides
from flashgen.runtime.options import DESCALES
from flashgen.runtime.request import SMALL_ARRAYS
from flashgen.runtime.selection import Choice, copy_binary
from flashgen.runtime.signature import KVCACHE, Signature
from flashgen.runtime.views import addressable, view_of

# The kernels' name for each argument's buffer, where it is another.
_BUFFERS = {
    "out": "o",
    "alibi_slopes": "slopes",
    "cu_seqlens_q": "q_offsets",
    "cu_seqlens_k": "k_offsets",
    "seqused_k": "lengths",
    "cache_seqlens": "lengths",
    "block_table": "table",
}
_CACHE_BUFFERS = {**_BUFFERS, "k_cache": "k", "v_cache": "v", "k": "new_k", "v": "new_v"}
_ANY_STRIDES = "alibi_slopes", *DESCALES  # the other small arrays need contiguous rows
_NOWHERE = View((1, 1, 1, 1), (0, 0, 0, 0))


class Upload(NamedTuple):
    """The place in the scratch of an array that the host holds."""

    name: str
    offset: int
    size: int  # in elements


class Plan(NamedTuple):
    """Serves every call of one signature."""

    device: Device
    fills_out: bool  # whether the output goes to the caller's own `out`
    allocated: dict[str, Form]  # the other outputs
    lse: Form | None  # the one that a forward pass can return
    written: tuple[str, ...]
    uploads: tuple[Upload, ...]
    scratch_bytes: int  # with room to align it, so that a workspace may start anywhere
    # Takes the stream and the aligned scratch. Then come the addresses of the borrowed arrays, of the allocated ones,
    # in a forward pass of the LSE (0 where none is wanted), and of the uploads.
    run: Callable[..., None]


def make_plan(signature: Signature, choice: Choice | None, device: Device, cache: Cache) -> Plan:
    """An empty problem has no `choice`."""
    draft = _Draft(signature, device, cache)
    backward, forms = signature.problem.backward, signature.forms
    run, used = draft.attend(choice) if choice else draft.clear_gradients() if backward else draft.clear()
    uploads = []
    for name in signature.held:
        uploads.append(Upload(name, used, forms[name].size))
        used += round_up(4 * forms[name].size, ALIGNMENT)
    allocated = {name: forms[name] for name in signature.allocated}
    lse = None if backward else Form.compact(signature.extent.lse_shape, "float32")
    return Plan(device, not allocated, allocated, lse, signature.written, (*uploads,), used and used + ALIGNMENT, run)


class _Draft:
    """Gathers launches over named buffers. A staged copy takes over its buffer's name, so the kernels read the copy."""

    def __init__(self, signature: Signature, device: Device, cache: Cache) -> None:
        self._signature, self._device, self._cache = signature, device, cache
        renamed = _CACHE_BUFFERS if signature.function is KVCACHE else _BUFFERS
        self._buffers = {name: renamed.get(name, name) for name in signature.forms}
        self._given = dict(self._buffers)  # the name under which each argument's own address arrives
        self._views = {
            name: view_of(name, form, signature.axes) for name, form in signature.forms.items() if name != "workspace"
        }
        self._scratch: dict[str, int] = {}

    def attend(self, choice: Choice) -> tuple[Callable[..., None], int]:
        variant, caller_views = choice.variant, dict(self._views)
        q, k, v = self._signature.function.qkv
        widths = {
            **dict.fromkeys((q, k, "dq", "dk"), variant.width),
            **dict.fromkeys((v, "out", "dout", "dv"), variant.value_width),
        }
        small = self._stage_small_arrays()
        inputs: list[Launch] = []
        outputs: list[Launch] = []
        for name, width in widths.items():
            form = self._signature.forms.get(name)
            if form and not addressable(self._views[name], form, width, variant):
                (outputs if name in self._signature.outputs else inputs).append(self._stage(name, width, form.dtype))
        schedule = variant.schedule(self._signature.problem, self._call())

        def bind(launch: Launch) -> Launcher:
            own = any(launch is other for other in schedule.launches)
            return self._device.bind(choice.binary, launch) if own else self._bind_copy(launch)

        launches = *small, *self._append(caller_views), *inputs, *schedule.launches, *outputs
        return self._bind(Schedule(launches, {**schedule.scratch, **self._scratch}), bind)

    def clear(self) -> tuple[Callable[..., None], int]:
        """With no score to compute, any rows that there are see no key. Their output is 0 and their LSE is the sink."""
        signature, device, out = self._signature, self._device, self._signature.forms["out"]
        launches = [*self._stage_small_arrays(), *self._append(self._views)]
        if not out.is_compact:
            view = self._views["out"]
            nothing = View((*view.shape[:-1], 0), view.strides)
            launches.append(dataclasses.replace(plan_copy(view, nothing, out.itemsize), buffers=("o", "")))
        compute, used = self._bind(Schedule(tuple(launches), self._scratch), self._bind_copy)

        *outer, heads, length = signature.extent.lse_shape
        rows, spread = math.prod(signature.extent.lse_shape), None
        if rows and signature.problem.sinks:
            shape = (math.prod(outer), heads, 1, length)
            copy = plan_copy(View(shape, compact_strides(shape)), View(shape, (0, 1, 0, 0)), 4)
            launches.append(dataclasses.replace(copy, buffers=("lse", "sinks")))
            spread, _ = self._bind(Schedule(tuple(launches), self._scratch), self._bind_copy)
        out_at, lse_at, out_bytes = self._names().index("o"), self._names().index("lse"), out.size * out.itemsize

        def run(stream: int, scratch: int, *addresses: int) -> None:
            (spread if spread and addresses[lse_at] else compute)(stream, scratch, *addresses)
            if rows and out.is_compact:
                device.fill(addresses[out_at], np.uint8(0), out_bytes, stream)
            if rows and addresses[lse_at] and not spread:
                device.fill(addresses[lse_at], np.float32(-np.inf), rows, stream)

        return run, used

    def clear_gradients(self) -> tuple[Callable[..., None], int]:
        """With no score to compute, Q, K and V have no effect. Each LSE is its sink, whose gradient is the LSEs'."""
        signature, device, names = self._signature, self._device, self._names()
        sizes = {name: signature.forms[name].size * signature.forms[name].itemsize for name in signature.outputs}
        zeroed = [(names.index(name), nbytes) for name, nbytes in sizes.items() if nbytes]
        launches = []
        if signature.problem.sinks and "dlse" in signature.forms and signature.forms["dlse"].size:
            launches = [*self._stage_small_arrays(), plan_sum_for_sinks(self._views["dlse"].shape)]
        compute, used = self._bind(Schedule(tuple(launches), self._scratch), self._bind_copy)

        def run(stream: int, scratch: int, *addresses: int) -> None:
            for index, nbytes in zeroed:
                device.fill(addresses[index], np.uint8(0), nbytes, stream)
            compute(stream, scratch, *addresses)

        return run, used

    def _names(self) -> list[str]:
        held = self._signature.held
        return [
            *(given for name, given in self._given.items() if name not in held),
            *([] if self._signature.problem.backward else ["lse"]),
            *map(self._given.__getitem__, held),
        ]

    def _bind(self, schedule: Schedule, bind: Callable[[Launch], Launcher]) -> tuple[Callable[..., None], int]:
        return schedule.bind(bind, self._names()), schedule.scratch_bytes

    def _bind_copy(self, launch: Launch) -> Launcher:
        return self._device.bind(copy_binary(self._device, self._cache), launch)

    def _stage(self, name: str, width: int, dtype: str) -> Launch:
        """The copy between an argument and a compact array of this width and dtype, which then stands for it."""
        form, view, buffer = self._signature.forms[name], self._views[name], self._buffers[name]
        staged = Form.compact((*view.shape[:-1], width), dtype)
        self._views[name] = View(staged.shape, tuple(stride // staged.itemsize for stride in staged.byte_strides))
        self._given[name] = f"given {buffer}"
        self._scratch[buffer] = staged.size * staged.itemsize
        order = -1 if name in self._signature.outputs else 1
        target, source = (self._views[name], view)[::order]
        launch = plan_copy(target, source, staged.itemsize, None if form.dtype == dtype else form.dtype)
        return dataclasses.replace(launch, buffers=(buffer, self._given[name])[::order])

    def _stage_small_arrays(self) -> list[Launch]:
        launches = []
        for name, form in self._signature.forms.items():
            if name in SMALL_ARRAYS and form.size:
                width, step = self._views[name].shape[-1], self._views[name].strides[-1]
                if form.dtype != SMALL_ARRAYS[name] or not (step == 1 or width == 1 or name in _ANY_STRIDES):
                    launches.append(self._stage(name, width, SMALL_ARRAYS[name]))
            elif name in ("lse", "dlse") and not form.is_compact:
                launches.append(self._stage(name, form.shape[-1], form.dtype))
        return launches

    def _strides(self, *names: str) -> list[Strides]:
        return [Strides(*self._views[name].strides[:-1]) for name in names if name in self._views]

    def _last_strides(self, name: str) -> HeadStrides:
        return HeadStrides(*self._views.get(name, _NOWHERE).strides[2:])

    def _append(self, views: Mapping[str, View]) -> list[Launch]:
        """It writes to the caller's own cache, so it goes before any copy of that is made."""
        extent, names = self._signature.extent, ("k_cache", "v_cache", "k", "v")
        if not (extent.appended and extent.batch):
            return []
        itemsize, table_stride = self._signature.forms["k"].itemsize, self._last_strides("block_table").batch
        launch = plan_append([views[name] for name in names], itemsize, extent.capacity, table_stride)
        return [dataclasses.replace(launch, buffers=(*(self._given[name] for name in names), "lengths", "table"))]

    def _call(self) -> Call:
        signature = self._signature
        extent, options, forms = signature.extent, signature.options, signature.forms
        return Call(
            strides=self._strides(*signature.function.qkv, "out"),
            scale=options["scale"],
            sm_margin=options.get("sm_margin", 0),
            mask_strides=MaskStrides(*self._views.get("mask", _NOWHERE).strides),
            bias_is_fp32="mask" not in forms or forms["mask"].dtype == "float32",
            slope_strides=self._last_strides("alibi_slopes"),
            descale_strides=[self._last_strides(name) for name in DESCALES],
            value_scale=options.get("v_descale", 1.0),
            out_dtype="fp16" if forms["out"].dtype == "float16" else "bf16",
            total_q=extent.total_q,
            capacity=extent.capacity,
            appended=extent.appended,
            pages=extent.pages,
            table_stride=self._last_strides("block_table").batch,
            gradient_strides=self._strides("dout", "dq", "dk", "dv"),
            deterministic=options.get("deterministic", False),
        )
