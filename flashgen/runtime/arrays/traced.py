"""The libraries whose arrays a fast path can take. These adapters write down what the ordinary ones would do."""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from flashgen.devices import Device
from flashgen.runtime.arrays.base import ALIGNMENT, VECTOR_BYTES, Library, TensorRef, compact_strides
from flashgen.runtime.arrays.libraries import MAX_STORAGE_BYTES, CuPy, PyTorch
from flashgen.runtime.torch_internals import direct_allocator, tensor_guard
from flashgen.tracing import Stage, Trace, Traced, performer

_ADDRESS = "an address"  # the one input that a trace can never hold constant


class _Expected(NamedTuple):
    """An array of a fast path, with None for each size or stride that may vary."""

    array: Traced
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]


class TracedLibrary(Library):
    """Stands for `library` in a trace. Each array is a traced variable, whose example is the caller's array."""

    # These are Python expressions, with braces for an array.
    strides: ClassVar[str]
    address: ClassVar[str]
    fixed: ClassVar[tuple[str, ...]]  # each must equal its value for the example

    def __init__(self, library: Library, trace: Trace, gpu: int) -> None:
        self._library, self._trace, self._gpu = library, trace, gpu
        stream = f"{trace.text(library.current_stream)}({gpu})"
        self._stream = trace.read(stream, library.current_stream(gpu), _ADDRESS, stage=Stage.SECOND)
        self._refs: dict[str, TensorRef] = {}

    def read(self, arrays: Mapping[str, Traced], examples: Mapping[str, TensorRef], varying: Container[Any]) -> None:
        """Adds the arrays' guards. `varying` holds (name, i) if the ith of an array's sizes and strides may vary.
        In a staged trace they vary only in the first stage, and the second requires those that the first had."""
        expected = {}
        for name, (form, *_) in examples.items():
            numbers = enumerate((*form.shape, *form.strides))
            fixed = tuple(None if (name, index) in varying else number for index, number in numbers)
            expected[name] = _Expected(arrays[name], fixed[: len(form.shape)], fixed[len(form.shape) :])
        self._trace.require(self._condition([*expected.values()], fixed=False), Stage.FIRST)
        if self._trace.staged:
            self._trace.require(self._condition([*expected.values()], fixed=True), Stage.SECOND)
        for name, (array, shape, strides) in expected.items():
            form = examples[name].form
            form = form._replace(
                shape=self._numbers(f"{array.name}.shape", shape, form.shape, name, 0),
                strides=self._numbers(self.strides.format(array.name), strides, form.strides, name, len(shape)),
            )
            self._refs[name] = TensorRef(form, self._address(array, examples[name]), array)

    def _condition(self, arrays: Sequence[_Expected], fixed: bool) -> str:
        """Returns the condition that the arrays are as expected, and like their examples in all but address. If the
        sizes and strides are `fixed`, they must be those of the first stage."""
        text, conditions = self._trace.text, []
        for array, shape, strides in arrays:
            conditions.append(f"type({array.name}) is {text(type(array.example))}")
            for form, numbers in ("{}.shape", shape), (self.strides, strides):
                if None in numbers and fixed:
                    first = self._trace.read(form.format(array.name), None, stage=Stage.FIRST)
                    conditions.append(f"{first.code} == {first.name}")
                elif None in numbers:
                    conditions.append(f"len(found := {form.format(array.name)}) == {len(numbers)}")
                    conditions += [f"found[{axis}] == {n}" for axis, n in enumerate(numbers) if n is not None]
                else:
                    conditions.append(f"{form.format(array.name)} == {numbers}")
        for array, *_ in arrays:  # these come last, as they are the least likely to differ
            for form in self.fixed:
                value = eval(form.format("array"), {"array": array.example})
                conditions.append(f"{form.format(array.name)} == {text(value)}")
        return " and ".join(conditions)

    def _numbers(self, code: str, fixed: Sequence[int | None], example: Any, name: str, first: int) -> tuple[Any, ...]:
        read = functools.partial(self._trace.read, stage=Stage.FIRST)
        every = read(code, example).name
        return tuple(
            read(f"{every}[{axis}]", example[axis], (name, first + axis)) if number is None else number
            for axis, number in enumerate(fixed)
        )

    def _address(self, array: Traced, example: TensorRef) -> Any:
        """Returns the array's address, which must have the example's alignment."""
        address = self._trace.read(self.address.format(array.name), example.address, _ADDRESS)
        bits = min(2 * example.form.alignment, VECTOR_BYTES) - 1
        self._trace.require(f"{address.name} & {bits} == {example.address & bits}")
        return address

    def gpu(self, name: str, array: Any) -> int:
        return self._gpu

    def describe_tensor(self, name: str, array: Any, gpu: int | None, stream: int) -> TensorRef:
        return self._refs[name]

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device, stream: int) -> tuple[Any, int]:
        array = self._trace.read(self._allocation(like, shape, dtype, device), None, stage=Stage.SECOND)
        return array, self._trace.read(self.address.format(array.name), ALIGNMENT, _ADDRESS)

    def _allocation(self, like: Traced, shape: tuple[int, ...], dtype: str, device: Device) -> str:
        function, *arguments = map(self._trace.text, (self._library.empty, like, shape, dtype, device, self._stream))
        return f"{function}({', '.join(arguments)})[0]"

    def current_stream(self, gpu: int) -> int:
        return self._stream  # type: ignore[no-any-return]

    def determinism(self) -> str | None:
        current = self._library.determinism
        self._trace.require(f"{self._trace.text(current)}() == {current()!r}")
        return current()

    def written(self, array: Any, device: Device, stream: int) -> None:
        performer(stream)(self._library.written, array, device, stream)


class _TracedCuPy(TracedLibrary):
    strides, address, fixed = "{}.strides", "{}.data.ptr", ("{}.dtype", "{}.device.id")


class _TracedPyTorch(TracedLibrary):
    pools_for_graphs = True
    strides, address, fixed = "{}.stride()", "{}.data_ptr()", ("{}.dtype", "{}.device", "{}.is_neg()")
    _library: PyTorch

    def _condition(self, arrays: Sequence[_Expected], fixed: bool) -> str:
        """Autograd must also track the same tensors as it did in the example."""
        is_tracking = self._library.torch.is_grad_enabled
        tracking, conditions = f"{self._trace.text(is_tracking)}()", [super()._condition(arrays, fixed)]
        for array, *_ in arrays:
            tracked = array.example.requires_grad and is_tracking()
            conditions.append(f"({array.name}.requires_grad and {tracking}) is {tracked}")
        if not (quick := self._quick_conditions(arrays, fixed)):
            return " and ".join(conditions)
        if any(array.example.requires_grad for array, *_ in arrays):
            quick.append(f"{tracking} is {is_tracking()}")
        return f"{' and '.join(quick)} or {' and '.join(conditions)}"

    def _quick_conditions(self, arrays: Sequence[_Expected], fixed: bool) -> list[str]:
        """Returns stricter conditions that are several times quicker, if PyTorch has its guard for tensors."""
        distinct: dict[int, _Expected] = {}
        conditions = []
        for expected in arrays:  # that guard takes each tensor only once
            twin = distinct.setdefault(id(expected.array.example), expected)
            if twin[1:] != expected[1:] and not fixed:
                return []
            if twin is not expected:
                conditions.append(f"{expected.array.name} is {twin.array.name}")
        traced, shapes, strides = zip(*distinct.values(), strict=True)
        if not (guard := tensor_guard(self._library.torch, [array.example for array in traced], shapes, strides)):
            return []
        text, names = self._trace.text, ", ".join(array.name for array in traced)
        if fixed:  # each first stage makes its own guard, from tensors that have the same roles as the examples
            every = [array for array, *_ in arrays]
            roles = _roles(*(array.example for array in every))
            self._trace.require(f"{text(_roles)}(*{text(tuple(every))}) == {text(roles)}", Stage.FIRST)
            guard = self._trace.read(
                f"{text(_guard_of)}({text(self._library.torch)}, {names})", None, stage=Stage.FIRST
            )
        return [*conditions, f"{text(guard)}({names})"]

    def _address(self, array: Traced, example: TensorRef) -> Any:
        address = super()._address(array, example)
        offset = f"{array.name}.storage_offset() * {example.form.itemsize}"  # a view adds it even to a null pointer
        self._trace.require(f"{address.name} >= {MAX_STORAGE_BYTES} or {address.name} > {offset}")
        return address

    def _allocation(self, like: Traced, shape: tuple[int, ...], dtype: str, device: Device) -> str:
        text, kind = self._trace.text, self._library.dtypes[dtype]
        numbers = [tuple(shape), compact_strides(shape)]
        if self._trace.staged and Traced in map(type, shape):  # the first stage makes the tuples
            numbers = [self._trace.derive("{}", [each], None) for each in numbers]
        form = ", ".join(map(text, numbers))
        usual = f"{like.name}.new_empty_strided({form}, dtype={text(kind)})"
        if not (direct := direct_allocator(self._library.torch, like.example)):
            return usual
        allocate, current_gpu = direct
        quick = f"{text(allocate)}({form}, {text(kind)})"
        return f"{quick} if {text(current_gpu)}() == {self._gpu} else {usual}" if current_gpu else quick


def _roles(*tensors: Any) -> list[tuple[int, bool]]:
    """Returns where each tensor first comes, and whether it requires gradients."""
    identities = [*map(id, tensors)]
    return [(identities.index(id(tensor)), tensor.requires_grad) for tensor in tensors]


def _guard_of(torch: Any, *tensors: Any) -> Any:
    guard = tensor_guard(torch, tensors, [tensor.shape for tensor in tensors], [tensor.stride() for tensor in tensors])
    return guard or (lambda *others: False)


TRACED: dict[type[Library], type[TracedLibrary]] = {PyTorch: _TracedPyTorch, CuPy: _TracedCuPy}
