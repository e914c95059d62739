"""The objects that a traced function computes with. They catch Python's operators, and PyTorch's and NumPy's calls."""

import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, MethodDescriptorType
from typing import Any, NoReturn

from flashgen.scalars import counted, shown
from flashgen.spec.functions import MAX_NODES
from flashgen.spec.tracer import terms
from flashgen.spec.tracer.operations import OPERATIONS
from flashgen.spec.tracer.operations.rows import element
from flashgen.spec.tracer.terms import TAPE, Tape, Term, Untraceable

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
# torch.compile may swap the sides of these, as in `2 * x`. Both orders must give one form, and so one kernel.
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"} | {
    name: name
    for name in ("add", "mul", "eq", "ne", "matmul", "and", "or", "xor", "bitwise_and", "bitwise_or", "bitwise_xor")
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "a_min": "min", "a_max": "max", "self": "input"}
_PLAIN = frozenset((Term, int, float, bool, str, type(None)))
_MOST_RESULTS = 4096
# By an operation and the very values of its operands: its result, and the numbers that it put on the tape.
_RESULTS: dict[Any, tuple[Term, list[Any]]] = {}


def is_array(x: Any) -> bool:
    """Returns whether this is an array of any library, and not one of NumPy's scalars."""
    return hasattr(type(x), "__dlpack__") or hasattr(type(x), "__cuda_array_interface__")


class _NoAttribute(Untraceable, AttributeError):
    """This keeps `hasattr` working on a traced value."""


class Symbolic:
    """The operators and methods of a traced value."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def term(self) -> Term:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name == "getitem":
            return read(args[0], args[1])
        if name == "embedding" and kwargs.get("padding_idx") is None and kwargs.get("max_norm") is None:
            return read(args[1], args[0])
        if name == "where" and type(func) is MethodDescriptorType:  # this is Tensor.where(x, condition, y)
            return call(name, *args[1:2], args[0], *args[2:], **kwargs)
        if name.startswith("r") and (name[1:] in _BINARY or name == "rdiv"):
            return call(name[1:], *reversed(args), **kwargs)
        return call(name, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *inputs, **kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(func.__name__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("item", "tolist", "numpy"):
            return self._refuse_conversion
        if name not in OPERATIONS:
            raise _NoAttribute(_why_untraceable(f".{name}"))
        return lambda *args, **kwargs: call(name, self, *args, **kwargs)

    def where(self, condition: Any, other: Any) -> Any:
        return call("where", condition, self, other)

    def __divmod__(self, other: Any) -> Any:
        return call("floordiv", self, other), call("mod", self, other)

    def __floor__(self) -> Any:
        return call("long", call("floor", self))

    def __ceil__(self) -> Any:
        return call("long", call("ceil", self))

    def __round__(self) -> Any:
        return call("long", call("round", self))

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise Untraceable("it loops over a traced number: loop over a range of fixed length, and use `where`")
        return (self[at] for at in range(self.shape[0]))

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> Any:
        return TAPE.get().device

    @property
    def dtype(self) -> Any:
        """PyTorch's dtype, unless that is not loaded or the code that asks is NumPy's kind."""
        term = self.term()
        name = term.dtype or {"float": "float32", "int": "int32", "long": "int64", "bool": "bool"}[term.type]
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        names = sys._getframe(1).f_code.co_names
        if torch and ("torch" in names or not {"np", "numpy", "astype"}.intersection(names)):
            return getattr(torch, name)
        return numpy.dtype(name) if numpy else name

    def __bool__(self) -> NoReturn:
        raise Untraceable(
            "it branches on a traced value, as `if`, `and`, `or`, `not`, `min`, `max` and `a < b < c` do: "
            "use `where`, `&`, `|`, `~`, `minimum` or `maximum`"
        )

    def _refuse_conversion(self) -> NoReturn:
        raise Untraceable(
            "a traced value is used as a Python number, as in math.tanh(x), float(x), range(x) or a_list[x]: "
            "use PyTorch's or NumPy's function, and make a list an array outside the function"
        )

    __float__ = __int__ = __index__ = _refuse_conversion

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable(
            "a traced value is made an array, or indexes one that the tracer cannot reach: "
            "bind that array to a variable outside the function, and index the variable"
        )


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: call(name, other, self)
    return lambda self, *other: call(name, self, *other)


for _name in *_BINARY, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert":
    setattr(Symbolic, f"__{_name}__", _operator(_name))
for _name in _BINARY:
    setattr(Symbolic, f"__r{_name}__", _operator(_name, reflected=True))


class Value(Symbolic):
    """An argument of the function, or something computed from one."""

    __slots__ = "_tape", "_term"

    def __init__(self, term: Term, tape: Tape) -> None:
        self._term, self._tape = term, tape

    def term(self) -> Term:
        if self._tape is not TAPE.get(None):
            raise Untraceable("a traced value was kept from an earlier call: compute it again in each call")
        return self._term

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._term.length,) if self._term.length else ()

    def __getitem__(self, index: Any) -> Any:
        given = index if isinstance(index, tuple) else (index,)
        indices = [x for x in given if not _keeps_all(x)]
        result = self
        if len(indices) > len(self.shape) or any(isinstance(x, slice) for x in indices):
            raise Untraceable("a computed value has too many indices, or is sliced: index the captured array itself")
        if indices:
            result = Value(element(self.term(), operand(indices[0])), self._tape)
        if result.shape and any(x is None for x in given):
            raise terms.second_axis()
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`autograd.Function.apply` has no hook, but it does ask whether each of its arguments is a tensor."""
        if self._tape.guards_gradients and self._term.expr.type == "float":
            _refuse_custom_backward(sys._getframe(1))
        return Value

    def __repr__(self) -> str:
        return f"<traced {self._term.type}>"


class Captured(Symbolic):
    """An array of the user's, with the indices that it has been given so far."""

    __slots__ = "_array", "_indices"

    def __init__(self, array: Any, indices: tuple[Value | None, ...]) -> None:
        self._array, self._indices = array, indices

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size, index in zip(self._array.shape, self._indices, strict=True) if index is None)

    def term(self) -> Term:
        """Returns the element, or the row if an axis of more than one element is left."""
        if sum(size > 1 for size in self.shape) > 1:
            raise Untraceable(
                f"an array of shape {self.shape} is used as a number: index all of its axes, or all but one"
            )
        indices = [
            index.term() if index is not None else terms.lane(size) if size > 1 else terms.literal(0)
            for size, index in zip(self._array.shape, self._indices, strict=True)
        ]
        if len(self.shape) > 1 and max(self.shape) > 1:
            raise terms.second_axis()
        return _read(self._array, indices)._term

    def __getitem__(self, index: Any) -> Any:
        given, tape = list(index) if type(index) is tuple else [index], TAPE.get()
        if any(x is None for x in given):
            result = self[tuple(x for x in given if x is not None)]
            if max(result.shape, default=1) > 1:
                raise terms.second_axis()
            return Value(result.term(), tape)
        free = [axis for axis, known in enumerate(self._indices) if known is None]
        for at, x in enumerate(given):
            if x is Ellipsis:
                given[at : at + 1] = [slice(None)] * (len(free) - len(given) + 1)
                break
        if len(given) > len(free):
            count = counted(len(given), "index", "indices")
            raise Untraceable(f"an array of shape {self.shape} has {count}: give it at most {len(free)}")
        array, indices = self._array, list(self._indices)
        for axis, x in zip(free, given, strict=False):
            if type(x) is slice:
                array = array if _keeps_all(x) else array[(*[slice(None)] * axis, x)]
                continue
            x, size = operand(x), array.shape[axis]
            _require_inside(x, size)
            indices[axis] = Value(terms.as_index(x), tape)
        rest = Captured(array, tuple(indices))
        if not rest.shape:
            return Value(rest.term(), tape)
        if any(x is not None and x.shape for x in indices):
            raise Untraceable("a row of indices selects rows, which gives two axes: index all axes in one bracket")
        return rest


_SINGLE = frozenset((Value, int))  # an index of these types takes one axis


def read(array: Any, index: Any) -> Any:
    """Returns `array[index]`, for an array of any library. Most reads give every axis an index, which is quick."""
    given = index if type(index) is tuple else (index,)
    if _SINGLE.issuperset(map(type, given)) and is_array(array) and len(given) == len(array.shape):
        return _read(original(array), given)
    return captured(array)[index]


def _read(array: Any, indices: Sequence[Any]) -> Value:
    tape = TAPE.get()
    place = tape.place_of(array)
    for index, size in zip(indices, tape.shapes[place], strict=True):
        if type(index) is int:
            _require_inside(index, size)
    return _guarded(_result(terms.gather, tape, (place, tape.forms[place][1], *indices), {}), tape)


def _require_inside(index: Any, size: int) -> None:
    if type(index) is int and not -size <= index < size:
        raise Untraceable(
            f"the index {index} is past an axis of {counted(size, 'element')}: use one that the array has"
        )


def captured(array: Any) -> Any:
    """Returns an array of any library as an object that traced values can index."""
    if issubclass(type(array), Symbolic):
        return array
    array = original(array)
    return Captured(array, (None,) * len(array.shape))


def original(array: Any) -> Any:
    """Returns the user's own array, given that or its stand-in from `closures`."""
    return array.original_array() if hasattr(type(array), "original_array") else array


def operand(x: Any) -> Any:
    """Returns a term for a traced value or an array, and a Python number for any other number."""
    kind = type(x)
    if kind in _PLAIN:
        return x
    if issubclass(kind, Symbolic):
        return x.term()
    if is_array(x):
        return x.item() if _is_host_number(x) else captured(x).term()
    if hasattr(kind, "item") and hasattr(kind, "dtype"):
        return x.item()
    if isinstance(x, numbers.Real):
        return int(x) if isinstance(x, numbers.Integral) else float(x)
    return x


def _is_host_number(array: Any) -> bool:
    """Returns whether this is a 0-d CPU tensor in a call on a GPU, which PyTorch too reads as a number."""
    on_gpu = getattr(TAPE.get().device, "type", None) == "cuda"
    return on_gpu and getattr(array, "is_cpu", False) and not array.shape and not array.requires_grad


def _keeps_all(index: Any) -> bool:
    if type(index) is slice:
        return index.start is None and index.stop is None and index.step is None
    return index is None or index is Ellipsis


def operation_name(func: Any) -> str:
    """Returns the key in `OPERATIONS` for one of PyTorch's functions. A custom op keeps its namespace, and has none."""
    name: str = getattr(func, "_qualified_op_name", None) or getattr(func, "_name", None) or func.__name__
    name = name.removeprefix("aten::").partition(".")[0]
    if name == "approx::tanh":  # FlexAttention's examples define it, and it is tanh in eager mode
        return "approx_tanh"
    return name[2:-2] if name.startswith("__") else name


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    if name in _MIRRORED and len(args) == 2 and type(args[0]) is not Value and type(args[1]) is Value:
        name, args = _MIRRORED[name], args[::-1]
    if (function := OPERATIONS.get(name)) is None:
        raise Untraceable(_why_untraceable(name))
    if (tape := TAPE.get(None)) is None:
        raise Untraceable("a traced value is used after its function has returned: keep none of them")
    if kwargs:
        kwargs = {_KEYWORDS.get(key, key): operand(value) for key, value in kwargs.items()}
    try:
        result = _result(function, tape, args, kwargs)
    except (TypeError, AttributeError, KeyError) as error:
        given = ", ".join([*map(shown, args), *(f"{key}=..." for key in kwargs)])
        raise Untraceable(f"{name}({given}) cannot be traced: pass only traced values, arrays and numbers") from error
    return Value(result, tape) if name == "approx_tanh" else _guarded(result, tape)  # it runs in an autograd.Function


def _guarded(result: Term, tape: Tape) -> Value:
    """Returns a result, which passes no gradient if the function computed it under `torch.no_grad()`."""
    if tape.guards_gradients and result.expr.type == "float" and not sys.modules["torch"].is_grad_enabled():
        result = terms.node("detach", "float", result)
    return Value(result, tape)


def _result(function: Callable[..., Term], tape: Tape, operands: Sequence[Any], kwargs: dict[str, Any]) -> Term:
    """Returns an operation's result, which is remembered, since the next call's trace is likely to need it again."""
    tape.steps += 1
    if tape.steps > 4 * MAX_NODES:
        raise terms.too_long()
    args = [x._term if type(x) is Value and x._tape is tape else operand(x) for x in operands]
    given, first = (*args, *kwargs.values()), len(tape.numbers)
    kinds = (*map(type, given),)
    # As a key, -0.0 equals 0.0, so its results are not remembered.
    has_negative_zero = float in kinds and "-0.0" in [repr(x) for x in given if type(x) is float]
    if has_negative_zero or not _PLAIN.issuperset(kinds):
        return function(*args, **kwargs)
    if known := _RESULTS.get(key := (function, first, given, kinds, *kwargs)):
        tape.numbers += known[1]
        return known[0]
    if len(_RESULTS) >= _MOST_RESULTS:
        _RESULTS.clear()
    result = function(*args, **kwargs)
    _RESULTS[key] = result, tape.numbers[first:]
    return result


def _why_untraceable(name: str) -> str:
    if name.endswith("_") or name == "setitem" or (name[:1] == "i" and name[1:] in _BINARY):
        return f"`{name}` changes an array in place: compute a new value, as in x = x + y"
    return (
        f"`{name}` cannot be traced: write it with arithmetic, comparisons, `where` and indexing, "
        "or compute it into an array outside the function"
    )


def _refuse_custom_backward(frame: FrameType | None) -> None:
    while frame and str(module := frame.f_globals.get("__name__")).startswith("torch."):
        if module == "torch.autograd.function" and frame.f_code.co_name == "apply":
            owner = frame.f_locals["cls"]
            if not {"approx", "tanh"}.issubset(owner.forward.__code__.co_names):
                raise Untraceable(
                    f"{owner.__name__} is an autograd.Function, whose own backward would be lost: write its formula "
                    "directly, since the derivative is automatic, and use .detach() to stop a gradient"
                )
        frame = frame.f_back
