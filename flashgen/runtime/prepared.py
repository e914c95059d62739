"""The launches of one call: the append, the attention kernels, and copies of what those cannot address in place."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from flashgen.arithmetic import round_up
from flashgen.cache import Cache
from flashgen.devices import Device, Launcher
from flashgen.kernels import Call, Strides, Variant, kernel_strides
from flashgen.kernels.copy import NamedView, View, plan_copy, plan_empty_gradients, plan_empty_lse, plan_zeros
from flashgen.launch import Launch, Schedule
from flashgen.runtime.appending import plan_append_before_attention
from flashgen.runtime.arrays.base import ALIGNMENT, TensorDesc
from flashgen.runtime.bind import BoundCall
from flashgen.runtime.request import spoken
from flashgen.runtime.selection import Choice, copy_binary
from flashgen.runtime.views import element_strides, view_of
from flashgen.spec.args import HeadStrides
from flashgen.spec.dtypes import storage_of
from flashgen.spec.features import OPTIONS


class Upload(NamedTuple):
    """The place in the scratch of an array that the host holds."""

    name: str
    offset: int
    size: int  # in elements


class PreparedCall(NamedTuple):
    """The launches of every call that has the same shapes, strides, dtypes and options. Only the addresses differ."""

    device: Device
    fills_out: bool  # whether the output goes to the caller's own `out`
    allocated: dict[str, TensorDesc]  # the other outputs
    lse: TensorDesc | None  # the one that a forward pass can return
    written: tuple[str, ...]
    uploads: tuple[Upload, ...]
    scratch_bytes: int  # with room to align it, so that a workspace may start anywhere
    # Takes the stream and the aligned scratch. Then come the addresses of the given arrays, of the allocated ones,
    # in a forward pass of the LSE (0 where none is wanted), and of the uploads.
    run: Callable[..., None]


def prepare_call(bound: BoundCall, choice: Choice | None, device: Device, cache: Cache) -> PreparedCall:
    """Plans and binds the launches. An empty problem has no `choice`."""
    backward, forms = bound.problem.backward, bound.forms
    if bound.function.plan:
        schedule = bound.function.plan(bound)
        bind = functools.partial(device.bind, copy_binary(device, cache))
        run, used = schedule.bind(bind, _in_order_of_addresses(bound, forms)), schedule.scratch_bytes
    else:
        builder = _PlanBuilder(bound, device, cache)
        run, used = builder.attend(choice) if choice else builder.clear_gradients() if backward else builder.clear()
    uploads, scratch_bytes = place_uploads(bound.host_arrays, forms, used)
    allocated = {name: forms[name] for name in bound.allocated}
    fills_out = bool(bound.outputs) and not allocated
    return PreparedCall(device, fills_out, allocated, bound.lse, bound.written, uploads, scratch_bytes, run)


def place_uploads(names: Iterable[str], forms: Mapping[str, TensorDesc], used: int) -> tuple[tuple[Upload, ...], int]:
    """Puts the host's arrays after the `used` bytes of scratch. Returns their places, and `scratch_bytes`."""
    uploads = []
    for name in names:
        uploads.append(Upload(name, used, size := math.prod(forms[name].stored_shape)))
        used += round_up(forms[name].itemsize * size, ALIGNMENT)
    return tuple(uploads), used and used + ALIGNMENT


def _in_order_of_addresses(bound: BoundCall, names: Iterable[str]) -> list[str]:
    """Returns these names for `bound.forms`, and the LSE, in the order in which `run` takes their addresses."""
    on_device = dict(zip(bound.forms, names, strict=True))
    uploaded = [*map(on_device.pop, bound.host_arrays)]
    return [*on_device.values(), *["lse"] * bool(bound.lse), *uploaded]


class _PlanBuilder:
    """Gathers launches over named buffers. A staged copy takes over its buffer's name, so the kernels read the copy."""

    def __init__(self, bound: BoundCall, device: Device, cache: Cache) -> None:
        self._bound, self._device, self._cache = bound, device, cache
        self._spec = spec = bound.problem.spec
        self.lse_shape = spec.args["lse"].shape(bound.sizes)
        self._forms: dict[str, TensorDesc] = {}
        self._views: dict[str, View] = {}
        self._given: dict[str, str] = {}  # the name under which each argument's own address arrives
        for keyword, form in bound.forms.items():
            name = spec.keywords[keyword].name if keyword in spec.keywords else keyword
            self._given[name] = name
            if (arg := spec.args.get(name)) and arg.sized:
                self._forms[name], self._views[name] = form, View(form.shape, element_strides(spoken(name), form))
            elif arg:
                self._forms[name], self._views[name] = form, view_of(keyword, form, bound.axes)
        self._scratch: dict[str, int] = {}

    def attend(self, choice: Choice) -> tuple[Callable[..., None], int]:
        variant, caller_views = choice.variant, dict(self._views)
        widths = {"head_dim": variant.width, "value_dim": variant.value_width}
        small = self._stage_small_arrays()
        inputs: list[Launch] = []
        outputs: list[Launch] = []
        for name, form in self._forms.items():
            arg = self._spec.args[name]
            # The append takes any strides.
            width = arg.is_operand and "appended" not in arg.dims and widths[arg.dims[-1]]
            if name == "q" and "rotary_cos" in self._bound.forms:
                self._stage(name, variant.width, form.dtype)  # the append makes this copy, and rotates it
            elif width and not _addressable(self._views[name], form, width, variant):
                (outputs if arg.written else inputs).append(self._stage(name, width, form.dtype))
        schedule = variant.schedule(self._bound.problem, self._call())

        def bind(launch: Launch) -> Launcher:
            own = id(launch) in map(id, schedule.launches)
            return self._device.bind(choice.binary, launch) if own else self._bind_copy(launch)

        launches = *small, *self._append(caller_views), *inputs, *schedule.launches, *outputs
        return self._bind(Schedule(launches, {**schedule.scratch, **self._scratch}), bind)

    def clear(self) -> tuple[Callable[..., None], int]:
        """Plans a call that has no score to compute. Any rows that it has see no key, so their output is 0."""
        device, out, rows = self._device, self._forms["out"], math.prod(self.lse_shape)
        launches = [*self._stage_small_arrays(), *self._append(self._views)]
        if not out.is_compact:
            launches.append(plan_zeros("out", self._views["out"], out.itemsize))
        compute, used = self._bind(Schedule(tuple(launches), self._scratch), self._bind_copy)
        with_lse = None
        if rows and (for_lse := plan_empty_lse(self._spec, *(1, *self.lse_shape)[-3:])):
            with_lse, _ = self._bind(Schedule((*launches, *for_lse), self._scratch), self._bind_copy)
        out_at, lse_at, out_bytes = self._names().index("out"), self._names().index("lse"), out.size * out.itemsize

        def run(stream: int, scratch: int, *addresses: int) -> None:
            (with_lse if with_lse and addresses[lse_at] else compute)(stream, scratch, *addresses)
            if rows and out.is_compact:
                device.fill(addresses[out_at], np.uint8(0), out_bytes, stream)
            if rows and addresses[lse_at] and not with_lse:
                device.fill(addresses[lse_at], np.float32(-np.inf), rows, stream)

        return run, used

    def clear_gradients(self) -> tuple[Callable[..., None], int]:
        """Plans a backward pass that has no score to compute, so that Q, K and V have no effect."""
        device, forms, names = self._device, self._forms, self._names()
        sizes = {name: forms[name].size * forms[name].itemsize for name in self._spec.outputs}
        zeroed = [(names.index(name), nbytes) for name, nbytes in sizes.items() if nbytes]
        launches = plan_empty_gradients(self._spec, *(1, *self.lse_shape)[-3:])
        wanted = launches and "dlse" in forms and forms["dlse"].size
        launches = [*self._stage_small_arrays(), *launches] if wanted else []
        compute, used = self._bind(Schedule(tuple(launches), self._scratch), self._bind_copy)

        def run(stream: int, scratch: int, *addresses: int) -> None:
            for index, nbytes in zeroed:
                device.fill(addresses[index], np.uint8(0), nbytes, stream)
            compute(stream, scratch, *addresses)

        return run, used

    def _names(self) -> list[str]:
        """Returns the buffers in the order in which `run` takes their addresses."""
        return _in_order_of_addresses(self._bound, self._given.values())

    def _bind(self, schedule: Schedule, bind: Callable[[Launch], Launcher]) -> tuple[Callable[..., None], int]:
        return schedule.bind(bind, self._names()), schedule.scratch_bytes

    def _bind_copy(self, launch: Launch) -> Launcher:
        return self._device.bind(copy_binary(self._device, self._cache), launch)

    def _stage(self, name: str, width: int, dtype: str) -> Launch:
        """Returns the copy between an argument and a compact array of this width and dtype, which then replaces it."""
        form, view = self._forms[name], self._views[name]
        staged = TensorDesc.compact((*view.shape[:-1], width), dtype)
        self._views[name] = View(staged.shape, tuple(stride // staged.itemsize for stride in staged.byte_strides))
        self._given[name] = f"given {name}"
        self._scratch[name] = staged.size * staged.itemsize
        order = -1 if self._spec.args[name].written else 1
        target, source = (self._views[name], view)[::order]
        launch = plan_copy(target, source, staged.itemsize, None if form.dtype == dtype else form.dtype)
        return dataclasses.replace(launch, buffers=(name, self._given[name])[::order])

    def _stage_small_arrays(self) -> list[Launch]:
        launches = []
        for name, form in self._forms.items():
            arg = self._spec.args[name]
            if arg.host_ok and form.size and not arg.sized:
                width, step, dtype = self._views[name].shape[-1], self._views[name].strides[-1], storage_of(arg.dtype)
                if form.dtype != dtype or not (step == 1 or width == 1 or arg.strides is HeadStrides):
                    launches.append(self._stage(name, width, dtype))
            elif name in ("lse", "dlse") and not form.is_compact:
                launches.append(self._stage(name, form.shape[-1], form.dtype))
        return launches

    def _append(self, views: Mapping[str, View]) -> list[Launch]:
        """Returns any append. It writes to the caller's own cache, so it must run before that is staged."""
        if "new_k" not in views:
            return []
        given = {name: NamedView(self._given[name], view, self._forms[name].dtype) for name, view in views.items()}
        return plan_append_before_attention(self._bound, given, self._views)

    def _call(self) -> Call:
        sizes, options = self._bound.sizes, self._bound.options
        dtypes = {name: form.dtype for name, form in self._forms.items()}
        return Call(
            strides=kernel_strides(self._spec, {name: view.strides for name, view in self._views.items()}),
            scale=options["scale"],
            sm_margin=options.get("sm_margin", 0),
            deterministic=options.get("deterministic", False),
            scalars={arg.name: arg.derived(dtypes, options) for arg in self._spec.scalars if arg.name not in OPTIONS},
            shapes={name: view.shape for name, view in self._views.items() if self._spec.args[name].sized},
            total_q=sizes["total_q"],
            capacity=sizes["capacity"],
            appended=sizes["appended"],
            pages=sizes["pages"],
        )


def _addressable(view: View, form: TensorDesc, width: int, variant: Variant) -> bool:
    """Returns whether a kernel that reads rows of this width can use Q, K, V, O or a gradient in place."""
    *steps, column = view.strides
    batch, rows, heads, columns = view.shape
    dense_rows = columns == width and (column == 1 or width == 1)
    vector = max(variant.alignment // form.itemsize, 1)
    aligned = not (form.alignment % variant.alignment or steps[0] % vector or steps[1] % vector or steps[2] % vector)
    return dense_rows and aligned and variant.can_address(Strides._make(steps), rows, heads, batch)
