"""Score and mask functions under torch.compile, which cannot follow flashgen's tracer.

Dynamo runs a function on placeholders, and a mode writes down its steps. So Dynamo guards whatever the function reads,
and its tensors become inputs of the op. The op traces those steps each time that it runs.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from flashgen.errors import ArgumentError
from flashgen.runtime.programmable import expand
from flashgen.runtime.torch_internals import compile_time_caller
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.spec.functions import INPUTS, MAX_ARRAYS
from flashgen.spec.tracer import operation_name

_INPUT_DTYPES = {
    kind: [torch.float32 if leaf.type == "float" else torch.int32 for leaf in leaves] for kind, leaves in INPUTS.items()
}
_AUGMENTED = "add sub mul div truediv floordiv floor_divide mod remainder pow and or xor lshift rshift".split()  # noqa: SIM905
_IN_PLACE = {spelling: name for name in _AUGMENTED for spelling in (f"i{name}", f"{name}_")}
_comptime = compile_time_caller()
_abs_operand: list[int | None] = [None]  # Dynamo traces one frame at a time
_trace_outside_the_graph = torch.compiler.disable(expand, reason="a function cannot be recorded, or has captured_grad")


def record_functions(args: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments with each function as text, beside the tensors and the numbers that it reads."""
    recorded = {**args}
    for name in [name for name in FUNCTION_FIELDS if name in args]:
        # A graph break inside a loop has Dynamo leave this whole frame to Python.
        if not torch.compiler.is_dynamo_compiling() or "captured_grad" in args:
            return _trace_outside_the_graph(args)  # type: ignore[no-any-return]
        recorded |= _Recording(FUNCTION_FIELDS[name], args["q"].device).run(args[name])
    return recorded


class _Recording(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Holds the steps as the JSON that `functions.replay` reads.

    The placeholders are on the meta device, so a tensor that was computed from one without a step is noticed.
    """

    def __init__(self, kind: str, device: Any) -> None:
        super().__init__()
        self.kind, self.device = kind, device
        self.placeholders: list[Any] = []
        self.places: dict[int, int] = {}  # by the id of a placeholder
        self.steps: list[str] = []
        self.arrays: list[Any] = []
        self.numbers: dict[str, list[Any]] = {"int": [], "float": []}

    def run(self, function: Callable[..., Any]) -> dict[str, Any]:
        inputs = [self._placeholder(dtype) for dtype in _INPUT_DTYPES[self.kind]]
        with self:
            returned = function(*inputs)
        steps = ",".join([*self.steps, self._text(returned)])
        found: dict[str, Any] = {f"{self.kind}_mod": f"[{steps}]"}
        found |= {f"{self.kind}_{number}s": values for number, values in self.numbers.items()}
        for place, array in enumerate(self.arrays):
            found[f"{self.kind}_array{place}"] = array if self.kind == "score" else array.detach()
        return found

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        every = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, (tuple, list)) else (arg,))]
        if not any(isinstance(x, torch.Tensor) and x.is_meta for x in every):
            return function(*map(self._real, args), **{key: self._real(value) for key, value in kwargs.items()})
        name, keywords = _name_of(function), ",".join([f'"{key}":{self._text(x)}' for key, x in kwargs.items()])
        operands = self._text(tuple(args))
        if name in _IN_PLACE and args[0].is_meta:  # x += y makes a new value, and the old one may not be used again
            name = _IN_PLACE[name]
            del self.places[id(args[0])]
        self.steps.append(f'["{name}",{operands},{{{keywords}}}]')
        if name == "getitem":
            return self._placeholder(args[0].dtype)
        examples = tuple([_example(x) for x in (*args, *kwargs.values())])
        return self._placeholder(_dtype_of(function, examples, tuple(kwargs)))

    def _placeholder(self, dtype: Any) -> Any:
        return self._numbered(torch.empty((), dtype=dtype, device="meta"))

    def _numbered(self, placeholder: Any) -> Any:
        self.places[id(placeholder)] = len(self.placeholders)
        self.placeholders.append(placeholder)
        return placeholder

    def _real(self, x: Any) -> Any:
        """Returns Q's device for a placeholder's, as in `table.to(q_idx.device)`."""
        return self.device if isinstance(x, torch.device) and x.type == "meta" else x

    def _text(self, x: Any) -> str:
        if isinstance(x, torch.Tensor) and not x.is_meta:
            return f'["array",{self._place_of(x)}]'
        if isinstance(x, torch.Tensor) and id(x) not in self.places:
            self._add_abs(x, self.placeholders)
        if isinstance(x, torch.Tensor) and id(x) in self.places:
            return f'["value",{self.places[id(x)]}]'
        if x is None or x is Ellipsis or isinstance(x, (bool, torch.dtype)):
            return f'["constant","{x}"]'
        if isinstance(x, (int, float)):
            number = "int" if isinstance(x, int) else "float"
            self.numbers[number].append(x)
            return f'["{number}",{len(self.numbers[number]) - 1}]'
        if isinstance(x, (str, torch.device)):
            return f'["text","{x}"]'
        if isinstance(x, slice):
            return f'["slice",{self._text(x.start)},{self._text(x.stop)},{self._text(x.step)}]'
        if isinstance(x, (tuple, list)):
            return "[" + ",".join(['"tuple"', *[self._text(item) for item in x]]) + "]"
        raise ArgumentError(f"in a whole graph, {self.kind}_mod may use only PyTorch's functions, and none in place")

    def _add_abs(self, result: Any, placeholders: list[Any]) -> None:
        """Dynamo does not show a mode Python's `abs`, so that step is looked up in Dynamo's graph."""
        _comptime(_find_abs_operand)
        if (place := _found_abs_operand()) is not None:
            self.steps.append(f'["abs",["tuple",["value",{place}]],{{}}]')
            self._numbered(result)

    def _place_of(self, array: Any) -> int:
        for place, known in enumerate(self.arrays):
            if known is array:
                return place
        if len(self.arrays) == MAX_ARRAYS:
            raise ArgumentError(f"{self.kind}_mod uses over {MAX_ARRAYS} arrays: gather some into one array")
        self.arrays.append(array)
        return len(self.arrays) - 1


def _find_abs_operand(context: Any) -> None:
    node = context.get_local("result").as_proxy().node
    nodes = [proxy.node for proxy in context.get_local("placeholders").as_proxy()]
    is_new_abs = node.target is operator.abs and node not in nodes and node.args[0] in nodes
    _abs_operand[0] = nodes.index(node.args[0]) if is_new_abs else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _found_abs_operand() -> int | None:
    return _abs_operand[0]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(function: Any) -> str:
    return "where_method" if function is torch.Tensor.where else operation_name(function)


def _example(x: Any) -> Any:
    """Returns a constant of the same type. A list that holds a dtype stands for a tensor."""
    if isinstance(x, torch.Tensor):
        return [x.dtype]
    if isinstance(x, (bool, int, float)):
        return True if isinstance(x, bool) else 1 if isinstance(x, int) else 1.0
    return () if isinstance(x, (tuple, list)) else x


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _dtype_of(function: Any, examples: tuple[Any, ...], keywords: tuple[str, ...]) -> Any:
    """Returns the dtype of a step's result, which a function may ask for. Failing that it is the first tensor's."""
    values = [torch.ones((1, 1), dtype=x[0], device="cpu") if isinstance(x, list) else x for x in examples]
    first = len(values) - len(keywords)
    try:
        return function(*values[:first], **dict(zip(keywords, values[first:], strict=True))).dtype
    except Exception:
        return next((x[0] for x in examples if isinstance(x, list)), torch.float32)
