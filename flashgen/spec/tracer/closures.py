"""Copies a function so that its NumPy, CuPy and JAX arrays can take traced indices, for which they have no hook.

The copy holds stand-ins for the arrays in its closure, its globals and its defaults, and in the functions, partials,
containers and objects that those hold. Nothing of the user's is changed, and whatever holds no array is not copied.
`jax.numpy` has no hook either, so that module gets a stand-in too.
"""

import contextlib
import copy
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from flashgen.spec.tracer.operands import Symbolic, call, is_array, original, read

_MOST_LEVELS = 12  # of references from the function to an array
_MOST_ITEMS = 256  # in one container or object
_MOST_VISITS = 20_000
_LIBRARIES = frozenset((*sys.stdlib_module_names, "numpy", "torch", "cupy", "jax", "flashgen")) - {"__main__"}
_ATOMS = frozenset((int, float, bool, str, bytes, type(None), types.BuiltinFunctionType))


def with_stand_ins(function: Any) -> Any:
    """Returns the copy, or the function itself if it reaches no such array."""
    if type(own := type(function).__call__) is types.FunctionType and not _is_of_library(own):
        method = types.MethodType(own, function)
        return function if (new := with_stand_ins(method)) is method else new
    return _Copier().visit(function, frozenset(), _MOST_LEVELS)


def _has_traced(index: Any) -> bool:
    return any(issubclass(type(x), Symbolic) for x in (index if isinstance(index, tuple) else (index,)))


@functools.cache
def _numpy_stand_in() -> type:
    ndarray: Any = sys.modules["numpy"].ndarray

    class NumpyStandIn(ndarray):  # type: ignore[misc]
        """A view of an array. Whatever NumPy computes from it is one of these too."""

        source: Any = None

        def original_array(self) -> Any:
            if self.source is None:
                self.source = self.view(ndarray)
            return self.source

        def __getitem__(self, index: Any) -> Any:
            return read(self, index) if _has_traced(index) else super().__getitem__(index)

        def take(self, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
            if _has_traced(indices) and mode == "raise" and (axis is not None or self.ndim == 1):
                return self[(*[slice(None)] * ((axis or 0) % self.ndim), indices)]
            return super().take(indices, axis, out, mode)

    return NumpyStandIn


class _StandIn:
    """Stands for an array of another library."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def original_array(self) -> Any:
        return self._array

    def __getitem__(self, index: Any) -> Any:
        return read(self, index) if _has_traced(index) else _StandIn(self._array[index])

    def __len__(self) -> int:
        return len(self._array)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array, name)


class _JaxNumpy:
    """Stands for `jax.numpy`. A function that gets a traced value is the tracer's operation of the same name."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(sys.modules["jax.numpy"], name)

        def function(*args: Any, **kwargs: Any) -> Any:
            if _has_traced((*args, *kwargs.values())):
                return call(name, *args, **kwargs)
            result = member(*map(original, args), **{key: original(value) for key, value in kwargs.items()})
            return _StandIn(result) if is_array(result) else result

        return function if callable(member) and not isinstance(member, type) else member


def _stand_in(array: Any) -> Any:
    if hasattr(type(array), "__torch_function__"):
        return array
    if not issubclass(type(array), getattr(sys.modules.get("numpy"), "ndarray", ())):
        return _StandIn(array)
    view = array.view(_numpy_stand_in())
    view.source = array
    return view


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """Returns the globals and attributes that some code names, with those of the functions that it defines."""
    return frozenset(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)))


def _is_of_library(x: Any) -> bool:
    return str(x.__name__ if isinstance(x, types.ModuleType) else x.__module__).partition(".")[0] in _LIBRARIES


class _Copier:
    def __init__(self) -> None:
        self.copies: dict[Any, tuple[Any, Any]] = {}  # each original is held too, so that its id is not used again

    def visit(self, x: Any, names: frozenset[str], levels: int) -> Any:
        """Returns an object or its copy. `names` are the attributes that the code which holds it may ask for."""
        if type(x) in _ATOMS or levels == 0 or len(self.copies) > _MOST_VISITS:
            return x
        key = id(x) if type(x) is types.FunctionType or is_array(x) else (id(x), names)
        if key not in self.copies:
            self.copies[key] = x, x  # this ends a cycle
            self.copies[key] = x, self._copy(x, names, levels - 1)
        return self.copies[key][1]

    def _changes(self, items: Iterable[tuple[Any, Any]], names: frozenset[str], levels: int) -> dict[Any, Any]:
        return {key: new for key, old in items if (new := self.visit(old, names, levels)) is not old}

    def _copy(self, x: Any, names: frozenset[str], levels: int) -> Any:
        kind = type(x)
        if kind is types.FunctionType:
            return self._function(x, levels)
        if is_array(x):
            return _stand_in(x)
        if kind is types.MethodType:
            function = self.visit(x.__func__, names, levels)
            owner = self.visit(x.__self__, _names_of(function), levels)
            return x if function is x.__func__ and owner is x.__self__ else types.MethodType(function, owner)
        if kind is functools.partial:
            parts = x.func, x.args, x.keywords
            function, args, keywords = new = self.visit(parts, _names_of(x.func), levels)
            return x if new is parts else functools.partial(function, *args, **keywords)
        if issubclass(kind, list | tuple | dict):
            return self._container(x, names, levels)
        if kind is types.ModuleType and x.__name__ == "jax.numpy":
            return _JaxNumpy()
        if kind is types.ModuleType:
            return x if _is_of_library(x) else self._module(x, names, levels)
        if kind is types.SimpleNamespace or not (
            _is_of_library(kind) or hasattr(kind, "__del__") or isinstance(x, type)
        ):
            return self._instance(x, names, levels)
        return x

    def _function(self, x: types.FunctionType, levels: int) -> Callable[..., Any]:
        names, cells = _names_in(x.__code__), x.__closure__ or ()
        contents = []
        for at, cell in enumerate(cells):
            with contextlib.suppress(ValueError):  # the cell is empty
                contents.append((at, cell.cell_contents))
        new_cells = self._changes(contents, names, levels)
        used = () if _is_of_library(x) else names.intersection(x.__globals__)
        new_globals = self._changes([(name, x.__globals__[name]) for name in used], names, levels)
        defaults, keywords = (self.visit(given, names, levels) for given in (x.__defaults__, x.__kwdefaults__))
        if not new_cells and not new_globals and defaults is x.__defaults__ and keywords is x.__kwdefaults__:
            return x
        closure = tuple(types.CellType(new_cells[at]) if at in new_cells else cell for at, cell in enumerate(cells))
        scope = x.__globals__ | new_globals if new_globals else x.__globals__
        function = types.FunctionType(x.__code__, scope, x.__name__, defaults, closure)
        function.__kwdefaults__ = keywords
        return function

    def _container(self, x: Any, names: frozenset[str], levels: int) -> Any:
        items = x.items() if isinstance(x, dict) else enumerate(x)
        if len(x) > _MOST_ITEMS or not (changes := self._changes(list(items), names, levels)):
            return x
        if isinstance(x, tuple):
            return tuple.__new__(type(x), [changes.get(at, item) for at, item in enumerate(x)])
        new = copy.copy(x)
        for key, value in changes.items():
            new[key] = value
        return new

    def _module(self, x: types.ModuleType, names: frozenset[str], levels: int) -> Any:
        changes = self._changes([(name, vars(x)[name]) for name in names.intersection(vars(x))], names, levels)
        return types.SimpleNamespace(**vars(x) | changes) if changes else x

    def _instance(self, x: Any, names: frozenset[str], levels: int) -> Any:
        """Copies an object with all of its attributes, and with the members of its class that the code names."""
        kind = type(x)
        members: dict[str, Any] = {}
        for owner in reversed(kind.__mro__):
            members |= {} if _is_of_library(owner) else dict(vars(owner))
        slots = [name for name, member in members.items() if type(member) is types.MemberDescriptorType]
        state = {name: getattr(x, name) for name in slots if hasattr(x, name)} | getattr(x, "__dict__", {})
        shared = [(name, members[name]) for name in names.intersection(members) - state.keys()]
        if len(state) > _MOST_ITEMS or not (changes := self._changes([*state.items(), *shared], names, levels)):
            return x
        try:
            new = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
            for name, value in (state | changes).items():
                is_method = name not in state and type(value) is types.FunctionType
                object.__setattr__(new, name, types.MethodType(value, new) if is_method else value)
        except (TypeError, AttributeError):  # its class is written in C, or has no room for a member
            return x
        return new


def _names_of(function: Any) -> frozenset[str]:
    return _names_in(function.__code__) if type(function) is types.FunctionType else frozenset()
