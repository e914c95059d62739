"""The body of one C function: its symbols, its argument checks, and the variables that its text needs."""

import re
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from flashgen.export.symbols import Level, Symbol, Type, common_type, span_of

_MARK = re.compile("\0(\\d+)\0")
# A statement of the function's own block, with the comment before it. Its further lines are indented, or close it.
_STATEMENT = re.compile(r"(?:^  //.*\n)*^  [^ }\n].*\n(?:^  [ }].*\n)*", re.MULTILINE)
_WIDTH = 120


class Refusal(NamedTuple):
    condition: Any
    status: str
    message: str  # for printf
    values: tuple[Symbol, ...]


class CProgram:
    """Makes and names the symbols of one C function, and implements `flashgen.arithmetic` for them."""

    def __init__(self) -> None:
        self.refusals: list[Refusal] = []
        self._symbols: dict[object, Any] = {}
        self._marked: list[Symbol] = []
        self._names: set[str] = set()

    def make(self, form: str, operands: tuple[Any, ...], level: Level, kind: Type, span: tuple[Any, Any]) -> Any:
        """Returns the one symbol for this expression, or a plain number if its range leaves only one."""
        if span[0] == span[1]:
            return span[0]
        key = form, *(id(operand) if isinstance(operand, Symbol) else repr(operand) for operand in operands)
        return self._symbols.setdefault(key, Symbol(self, form, operands, level, kind, span))

    def given(self, text: str, kind: Type, low: float, high: float) -> Any:
        """Returns the symbol of a value that the function can read, and whose range has been checked."""
        return self.make(text, (), Level.ATOM, kind, (low, high))

    def settle(self, symbol: Symbol, value: int) -> None:
        """Replaces the expression by this number from now on. A check must have shown that they are equal."""
        self._symbols |= {key: value for key, known in self._symbols.items() if known is symbol}

    def name(self, symbol: Symbol, name: str) -> None:
        if symbol.operands and not symbol.name:
            symbol.name = self.variable(name)

    def variable(self, name: str) -> str:
        """Returns a name for a new variable: this one, with a number if it is taken."""
        numbered = (f"{name}_{number}" for number in range(2, len(self._names) + 3))
        self._names.add(free := next(free for free in (name, *numbered) if free not in self._names))
        return free

    # The operations of flashgen.arithmetic

    def minimum(self, a: Any, b: Any) -> Any:
        return self._extreme(min, a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return self._extreme(max, a, b)

    def _extreme(self, pick: Callable[..., Any], a: Any, b: Any) -> Any:
        for smaller, larger in (a, b), (b, a):
            if span_of(smaller)[1] <= span_of(larger)[0]:
                return smaller if pick is min else larger
        low, high = map(pick, span_of(a), span_of(b))
        return self.make(f"{pick.__name__}imum({{}}, {{}})", (a, b), Level.ATOM, "int64_t", (low, high))

    def truncated(self, value: Symbol) -> Any:
        return self.make("(int64_t)({})", (value,), Level.ATOM, "int64_t", (int(value.span[0]), int(value.span[1])))

    def select(self, condition: Symbol, chosen: Any, otherwise: Any) -> Any:
        ends = *span_of(chosen), *span_of(otherwise)
        kind = common_type(chosen, otherwise)
        return self.make("{} ? {} : {}", (condition, chosen, otherwise), Level.CHOICE, kind, (min(ends), max(ends)))

    def refuse(self, condition: Any, message: str, *values: object, status: str = "TOO_LARGE") -> None:
        if condition is False:
            return
        text = message.format(*("%lld" if isinstance(value, Symbol) else value for value in values))
        self.refusals.append(Refusal(condition, status, text, tuple(v for v in values if isinstance(v, Symbol))))
        if condition.form == "{} > {}":  # whatever is worked out from here on runs only past this check
            bounded, bound = condition.operands
            bounded.span = bounded.span[0], min(bounded.span[1], span_of(bound)[1])

    # Text

    def mark(self, symbol: Symbol) -> str:
        self._marked.append(symbol)
        return f"\0{len(self._marked) - 1}\0"

    def body(self, caller: Callable[[], str]) -> str:
        """Returns the text of a Jinja `call` block with its marks resolved. Each variable is declared just before the
        first statement that needs it, and so after the checks that its range depends on."""
        declared: dict[Symbol, str] = {}

        def resolve(statement: re.Match[str]) -> str:
            known = len(declared)
            text = _MARK.sub(lambda mark: _text(self._marked[int(mark[1])], Level.CHOICE, declared), statement[0])
            return "".join(map(_wrapped, [*list(declared.values())[known:], *text.splitlines()]))

        return _STATEMENT.sub(resolve, caller())


def factor(value: Any) -> str:
    """Returns the C text of a value that needs no variable, parenthesised for use in a product."""
    return _text(value, Level.PRODUCT, {})


def _text(value: Any, loosest: int, declared: dict[Symbol, str]) -> str:
    if not isinstance(value, Symbol):
        return repr(value).lower()
    if value.name is None:
        text = _expression(value, declared)
        return f"({text})" if value.level > loosest else text
    if value not in declared:
        kind = "int64_t" if value.type == "int" else value.type
        declared[value] = f"  const {kind} {value.name} = {_expression(value, declared)};"
    return value.name


def _expression(symbol: Symbol, declared: dict[Symbol, str]) -> str:
    def loosest(place: int, operand: Any) -> int:
        if symbol.level is Level.ATOM:
            return Level.CHOICE
        if symbol.level is Level.LOGIC:  # compilers want && within || in parentheses
            return symbol.level if getattr(operand, "form", None) == symbol.form else Level.COMPARISON
        return symbol.level if place == 0 and symbol.level <= Level.SUM else symbol.level - 1

    return symbol.form.format(*(_text(item, loosest(i, item), declared) for i, item in enumerate(symbol.operands)))


def _wrapped(line: str) -> str:
    """Returns the line, broken between arguments or conditions if it is too long, and never inside a string."""
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    glued = re.sub(r'"[^"]*"|(?<![,&|)]) |(?<=\)) (?!return)', lambda part: part[0].replace(" ", "\1"), line)
    lines = textwrap.wrap(glued, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return "".join(part.replace("\1", " ") + "\n" for part in lines)
