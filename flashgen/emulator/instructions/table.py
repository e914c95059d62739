"""Decodes instructions in two stages: the modifiers once per distinct opcode, and the operands once per statement."""

import functools
from collections.abc import Callable, Container
from typing import NamedTuple

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import Type, Vector
from flashgen.emulator.hazard import unsupported
from flashgen.emulator.registers import Operands, integer


class InstructionForm(NamedTuple):
    """Describes an opcode with its modifiers. `bind` must return a new closure each time, as that locates hazards."""

    bind: Callable[[Operands], Step]
    has_result: bool = True  # it writes its first operand
    second_result: bool = False  # it writes its second operand too
    collective: bool = False  # the lanes of a warp execute it together
    blocking: bool = False  # it may leave its threads blocked
    accumulates: bool = False  # it also reads its first operand
    warpgroup: bool = False  # the warps of a warpgroup execute it together
    coordinated: bool = False  # it orders only some of a block, or is asynchronous, and so needs a `Coordinator`
    polls: bool = False  # it reads global memory in a way that may see another block's write
    sleeps: bool = False  # it yields to other threads


class Opcode:
    """Holds an opcode's modifiers. A handler consumes those that it implements, and any that remain are an error."""

    def __init__(self, text: str) -> None:
        self.name, *self.modifiers = text.split(".")

    def choice(self, options: Container[str]) -> str | None:
        """Consumes and returns the first modifier that is one of these."""
        for modifier in self.modifiers:
            if modifier in options:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def flag(self, modifier: str) -> bool:
        return self.choice((modifier,)) is not None

    def one_of(self, options: Container[str]) -> str:
        modifier = self.choice(options)
        if modifier is None:
            raise unsupported(f"this form of {self.name}")
        return modifier

    def require(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.one_of((modifier,))


Handler = Callable[[Opcode], InstructionForm]
_HANDLERS: dict[str, list[tuple[Container[str] | None, Handler]]] = {}


def instruction(*names: str, when: Container[str] | None = None) -> Callable[[Handler], Handler]:
    """Registers a handler. Where several share a name, `when` holds the modifiers that select this one.

    The first that is selected wins, and one with no `when` comes last.
    """

    def enter(handler: Handler) -> Handler:
        for name in names:
            _HANDLERS.setdefault(name, []).append((when, handler))
        return handler

    return enter


@functools.cache
def lookup(text: str) -> InstructionForm:
    opcode = Opcode(text)
    for when, handler in sorted(_HANDLERS.get(opcode.name, ()), key=lambda entered: entered[0] is None):
        if when is None or any(modifier in when for modifier in opcode.modifiers):
            form = handler(opcode)
            if opcode.modifiers:
                raise unsupported(f"the modifier .{opcode.modifiers[0]} of {opcode.name}")
            return form
    raise unsupported("this instruction")


def no_effect(count: int) -> InstructionForm:
    """Returns an instruction that takes this many operands and does nothing."""

    def bind(operands: Operands) -> Step:
        operands.expect(count)
        return lambda batch: None

    return InstructionForm(bind, has_result=False)


def with_immediates(count: int, step: Callable[..., None], **traits: bool) -> InstructionForm:
    """Returns an instruction with no result, whose operands are this many integers. `step` takes the batch and them."""

    def bind(operands: Operands) -> Step:
        operands.expect(count)
        values = [integer(token) for token in operands.tokens]
        return lambda batch: step(batch, *values)

    return InstructionForm(bind, has_result=False, **traits)


def elementwise(function: Callable[..., Vector], result: Type, *types: Type) -> InstructionForm:
    """Returns an instruction `d, a, b, ...` that works on each lane independently."""

    def bind(operands: Operands) -> Step:
        operands.expect(len(types) + 1)
        sources = [operands.source(position, dtype) for position, dtype in enumerate(types, 1)]
        return apply(function, operands.target(0, result), sources, types)

    return InstructionForm(bind)


def apply(function: Callable[..., Vector], target: int, sources: list[int], types: tuple[Type, ...]) -> Step:
    """Returns a step that applies a function to registers, with the common arities unrolled.

    A register keeps the dtype that it was last written in, so most reads need no view.
    """
    if len(sources) == 1:
        (a,), (type_a,) = sources, types

        def unary(batch: Batch) -> None:
            registers = batch.registers
            x = registers[a]
            registers[target] = function(x if x.dtype is type_a else x.view(type_a))

        return unary

    if len(sources) == 2:
        (a, b), (type_a, type_b) = sources, types

        def binary(batch: Batch) -> None:
            registers = batch.registers
            x, y = registers[a], registers[b]
            registers[target] = function(
                x if x.dtype is type_a else x.view(type_a), y if y.dtype is type_b else y.view(type_b)
            )

        return binary

    typed = list(zip(sources, types, strict=True))

    def general(batch: Batch) -> None:
        registers = batch.registers
        registers[target] = function(
            *[x if (x := registers[slot]).dtype is dtype else x.view(dtype) for slot, dtype in typed]
        )

    return general
