"""Turns a run of ordinary Python into a short function that repeats it for other inputs, as torch.compile does.

The code runs once on `Traced` values. Each holds an example, and writes down the arithmetic that is done with it. A
branch follows the example, and leaves a guard. The function returns `MISS`, having done nothing, if a guard fails.

A staged trace gives a function that does what depends only on sizes, and returns a second function for all the rest.
"""

import enum
import operator
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

MISS = NotImplemented
_VARIABLE = re.compile(r"\bt\d+\b")


class Stage(enum.Enum):
    """Which of a staged trace's two functions has a statement. The second can use the variables of the first."""

    FIRST = enum.auto()
    SECOND = enum.auto()  # and so has whatever uses its variable
    BOTH = enum.auto()
    DERIVED = enum.auto()  # the first, if all of its variables are only there, and otherwise both


class NeedsValue(Exception):
    """A traced value went where the trace cannot follow it, such as into a cache's key. It depends on `inputs`."""

    def __init__(self, inputs: frozenset[Hashable]) -> None:
        self.inputs = inputs


def _binary(sign: str, apply: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: "Traced", other: Any) -> Any:
        if other is self and sign in ("==", "!="):
            return sign == "=="
        if sign == "+" and type(other) is type(self.example) is int and other == 0:
            return self
        operands = (other, self) if reflected else (self, other)
        return self.trace.derive(f"{{}} {sign} {{}}", operands, apply(*map(example, operands)))

    return method


def _both(sign: str, apply: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _binary(sign, apply), _binary(sign, apply, reflected=True)


class Traced:
    """A variable of the function that a `Trace` is writing. `code` is the expression that it is assigned."""

    __slots__ = "code", "example", "inputs", "name", "trace"

    def __init__(self, trace: "Trace", name: str, code: str, example: Any, inputs: frozenset[Hashable]) -> None:
        self.trace, self.name, self.code, self.example, self.inputs = trace, name, code, example, inputs

    def __bool__(self) -> bool:
        truth = bool(self.example)
        # A comparison is quicker in the guard itself than through its variable.
        condition = self.code if type(self.example) is bool else self.name
        self.trace.require(condition if truth else f"not ({condition})", Stage.DERIVED)
        return truth

    def __hash__(self, *_: object) -> NoReturn:
        raise NeedsValue(self.inputs)

    __index__ = __int__ = __float__ = __str__ = __format__ = __hash__

    __add__, __radd__ = _both("+", operator.add)
    __sub__, __rsub__ = _both("-", operator.sub)
    __mul__, __rmul__ = _both("*", operator.mul)
    __truediv__, __rtruediv__ = _both("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _both("//", operator.floordiv)
    __mod__, __rmod__ = _both("%", operator.mod)
    __pow__, __rpow__ = _both("**", operator.pow)
    __and__, __rand__ = _both("&", operator.and_)
    __or__, __ror__ = _both("|", operator.or_)
    __lt__, __le__ = _binary("<", operator.lt), _binary("<=", operator.le)
    __gt__, __ge__ = _binary(">", operator.gt), _binary(">=", operator.ge)
    __eq__, __ne__ = _binary("==", operator.eq), _binary("!=", operator.ne)

    def __neg__(self) -> Any:
        return self.trace.derive("-{}", (self,), -self.example)

    def __abs__(self) -> Any:
        return computed(abs, self)

    def bit_length(self) -> int:
        length: int = settled(computed(int.bit_length, self))
        return length


class Trace:
    """The function being written. All of its guards and arithmetic come before the first of its effects."""

    def __init__(self, staged: bool = False) -> None:
        self.staged = staged
        self.last_parameters: str | None = None  # the arguments that its latest launch left in the launch buffer
        self._derived: dict[str, Traced] = {}  # by expression
        self._steps: dict[str, tuple[str | None, Stage]] = {}  # each statement, with its variable; None for a guard
        self._stages: dict[str, Stage] = {}  # by variable
        self._effects: list[str] = []
        self._enclosure: tuple[str, str, int] | None = None  # what enters, what leaves, and the effects within
        self._constants: dict[int | bytes, tuple[str, object]] = {}

    def text(self, value: Any) -> str:
        """Returns the expression for a traced value, a constant, or a tuple of them."""
        if isinstance(value, Traced):
            return value.name
        if type(value) in (int, bool, type(None)):
            return f"({value})"
        if isinstance(value, tuple) and _has_traced(value):
            items = f"({', '.join(map(self.text, value))},)"
            return items if type(value) is tuple else f"{self.text(tuple.__new__)}({self.text(type(value))}, {items})"
        key = value if type(value) is bytes else id(value)  # launches with equal parameters then pack them once
        return self._constants.setdefault(key, (f"c{len(self._constants)}", value))[0]

    def read(self, code: str, example: Any, *inputs: Hashable, stage: Stage = Stage.BOTH) -> Any:
        """Returns a new variable. `inputs` name what it depends on, for `NeedsValue`."""
        variable = Traced(self, f"t{len(self._steps)}", code, example, frozenset(inputs))
        self._stages[variable.name] = stage = self._stage_of(code, stage)
        self._steps[f"{variable.name} = {code}"] = variable.name, stage
        return variable

    def derive(self, form: str, operands: Sequence[Any], example: Any) -> Any:
        """Returns the one variable for an expression without effects. `form` has a pair of braces for each operand."""
        code = form.format(*map(self.text, operands))
        if code not in self._derived:
            inputs = (name for operand in operands if isinstance(operand, Traced) for name in operand.inputs)
            self._derived[code] = self.read(code, example, *inputs, stage=Stage.DERIVED)
        return self._derived[code]

    def require(self, condition: str, stage: Stage = Stage.BOTH) -> None:
        statement, stage = f"if not ({condition}): return MISS", self._stage_of(condition, stage)
        if self._steps.setdefault(statement, (None, stage))[1] is not stage:
            self._steps[statement] = None, Stage.BOTH

    def varies(self, variable: Traced) -> bool:
        """Returns whether each call computes the variable again, which it does unless a first stage has fixed it."""
        return self._stages[variable.name] is not Stage.FIRST

    def effect(self, form: str, *operands: Any) -> Any:
        """Writes down an expression with an effect, and does not evaluate it. Only later effects may use the result."""
        result = Traced(self, f"effect{len(self._effects)}", "", None, frozenset())
        self._effects.append(f"{result.name} = {form.format(*map(self.text, operands))}")
        return result

    def perform(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.effect(_call_form(arguments), function, *arguments)

    def enclose_effects(self, enter: Callable[[], object], leave: Callable[[], object]) -> None:
        """Puts all the effects so far between these two calls, in place of any earlier pair."""
        self._enclosure = self.text(enter), self.text(leave), len(self._effects)

    def function(self, parameters: str, result: Any, first_only: bool = False) -> Callable[..., Any]:
        """Returns the function. An exception before the effects is a miss. Both stages take the same parameters, and
        with `first_only` the first returns the result itself."""
        ending = [*self._effects]
        if self._enclosure:
            enter, leave, count = self._enclosure
            ending[:count] = f"{enter}()", "try:", *(f"    {each}" for each in ending[:count]), f"finally: {leave}()"
        ending.append(f"return {self.text(result)}")
        steps = {statement: variable for statement, (variable, _) in self._steps.items()}
        if self.staged:
            stages = {statement: stage for statement, (_, stage) in self._steps.items()}
            second = {statement: steps[statement] for statement in steps if stages[statement] is not Stage.FIRST}
            steps = {statement: steps[statement] for statement in steps if stages[statement] is not Stage.SECOND}
            ending = ending if first_only else [*_definition(parameters, second, ending), "return traced"]
        source = "\n".join(_definition(parameters, steps, ending))
        names: dict[str, Any] = {"MISS": MISS, **dict(self._constants.values())}
        exec(compile(source, "<flashgen trace>", "exec"), names)
        function: Callable[..., Any] = names["traced"]
        function.__doc__ = source
        return function

    def _stage_of(self, code: str, wanted: Stage) -> Stage:
        """Returns the stage of an expression, given those of the variables that it uses."""
        if not self.staged:
            return Stage.BOTH
        used = {self._stages[name] for name in _VARIABLE.findall(code) if name in self._stages}
        if Stage.SECOND in used:
            return Stage.SECOND
        if wanted is Stage.DERIVED:
            return Stage.FIRST if used == {Stage.FIRST} else Stage.BOTH
        return wanted


def _definition(parameters: str, steps: dict[str, str | None], ending: Sequence[str]) -> list[str]:
    """Returns the lines of a function, without the variables that nothing needs."""
    needed, kept = set(_VARIABLE.findall(" ".join(ending))), []
    for statement, variable in reversed(steps.items()):
        if variable is None or variable in needed:
            needed.update(_VARIABLE.findall(statement))
            kept.append(f"    {statement}")
    body = "try:", *(kept[::-1] or ["    pass"]), "except Exception:", "    return MISS", *ending
    return [f"def traced({parameters}):", *(f"    {line}" for line in body)]


def _call_form(arguments: Sequence[Any]) -> str:
    return f"{{}}({', '.join(['{}'] * len(arguments))})"


def _has_traced(value: Any) -> bool:
    return isinstance(value, Traced) or (isinstance(value, tuple) and any(map(_has_traced, value)))


def example(value: Any) -> Any:
    """Returns the value as it is in this run. This leaves no guard."""
    return value.example if isinstance(value, Traced) else value


def settled(value: Any) -> Any:
    """Returns the value as it is in this run, and has the function require that."""
    if isinstance(value, Traced):
        bool(value == value.example)
    return example(value)


def computed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that has no effect. A trace does not look inside it."""
    for argument in arguments:
        if type(argument) is Traced:
            value = function(*map(example, arguments))
            return argument.trace.derive(_call_form(arguments), (function, *arguments), value)
    return function(*arguments)


def performer(value: Any) -> Callable[..., Any]:
    """Returns what calls a function that has an effect, given a value that is traced whenever there is a trace."""
    return value.trace.perform if isinstance(value, Traced) else operator.call
