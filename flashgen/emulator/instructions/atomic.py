"""Implements atomics on global memory, and the fences and sleeps that go with them."""

from collections.abc import Callable

import numpy as np

from flashgen.emulator.batch import Batch, Step
from flashgen.emulator.dtypes import F32, INTEGERS, S64, Type, Vector
from flashgen.emulator.instructions.access import take_ordering
from flashgen.emulator.instructions.table import InstructionForm, Opcode, instruction, no_effect, with_immediates
from flashgen.emulator.instructions.updates import add_floats, update
from flashgen.emulator.lanes import to_bits
from flashgen.emulator.registers import Operands

_OPERATIONS: dict[str, Callable[..., Vector]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "inc": lambda old, limit: (old + 1) * (old < limit),
    "exch": lambda old, value: value,
    "cas": lambda old, expected, value: old + (value - old) * (old == expected),
}
_COUNTING = ("add", "inc")  # these implement counters, and no thread waits on them


def _arithmetic(opcode: Opcode) -> tuple[str, Type, int]:
    """Returns the operation, the element type and the number of elements."""
    if opcode.flag("f32"):
        return opcode.one_of(("add",)), F32, int((opcode.choice(("v2", "v4")) or "v1")[1:])
    return opcode.one_of(_OPERATIONS), INTEGERS[opcode.one_of(("b32", "u32", "s32", "b64", "u64", "s64"))], 1


@instruction("atom", "red")
def _atomic(opcode: Opcode) -> InstructionForm:
    ordering = take_ordering(opcode, opcode.choice(("relaxed", "acquire", "release", "acq_rel")))
    opcode.flag("global")  # a generic address in any other space is out of bounds
    (name, dtype, count), returns = _arithmetic(opcode), opcode.name == "atom"
    operation, arity = add_floats if dtype is F32 else _OPERATIONS[name], 2 if name == "cas" else 1
    polls, hinted = returns and dtype is not F32, opcode.flag("L2::cache_hint")

    def bind(operands: Operands) -> Step:
        operands.expect(returns + 1 + arity + hinted)
        targets = operands.targets(0, dtype, count) if returns else []
        (base, offset), line = operands.address(returns), operands.line
        sources = [operands.sources(position - hinted, dtype, count) for position in range(-arity, 0)]

        def step(batch: Batch) -> None:
            registers, lanes = batch.registers, batch.active
            addresses = lanes.pick(registers[base]).view(S64) + offset
            rows = [np.stack([lanes.pick(registers[slot]).view(dtype) for slot in slots], 1) for slots in sources]
            batch.dependency.write(lanes, addresses, dtype.itemsize * count)
            order, found = batch.interleaving.order(lanes.count), np.empty_like(rows[0])
            found[order] = update(batch.launch.memory, addresses[order], operation, *(row[order] for row in rows))
            batch.stats.global_bytes_read += found.nbytes
            batch.stats.global_bytes_written += found.nbytes
            for position, target in enumerate(targets):
                registers[target] = lanes.spread(np.ascontiguousarray(found[:, position]))
            if polls:
                batch.interleaving.observe((lanes.bits, addresses.tobytes(), found.tobytes()))
                if name not in _COUNTING:
                    batch.flags.read(lanes, addresses, ordering, line)
            if dtype is F32:
                batch.flags.add(lanes)
            elif (changed := (operation(found, *rows) != found)[:, 0]).any():
                batch.flags.write(batch.lanes(to_bits(lanes.spread(changed))), addresses[changed], ordering, line)

        return step

    return InstructionForm(bind, has_result=returns, polls=polls)


@instruction("membar", "fence")
def _memory_fence(opcode: Opcode) -> InstructionForm:
    """Implements a fence. Global accesses take effect in program order here, so only the check of flags uses it."""
    ordering = take_ordering(opcode, opcode.choice(("sc", "acq_rel", "acquire", "release")) or "acq_rel")
    return with_immediates(0, lambda batch: batch.flags.fence(batch.active, ordering))


@instruction("nanosleep")
def _sleep(opcode: Opcode) -> InstructionForm:
    opcode.require("u32")
    return no_effect(1)._replace(sleeps=True)
