"""The exception that the emulator raises, which names the source line at fault."""

from collections.abc import Sequence

from flashgen.errors import KernelError


class Hazard(KernelError):
    """A kernel broke a rule. `line` is the line of the kernel's own body, where one is known."""

    def __init__(self, kind: str, detail: str, line: int | None = None) -> None:
        super().__init__(kind, detail, line)
        self.kind = kind
        self.detail = detail
        self.line = line

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"

    def at(self, opcode: str, lines: Sequence[int], source: Sequence[str]) -> "Hazard":
        """Adds the location. `lines` runs from the kernel's body down through the inlined functions."""
        quotes = [f"line {line}" + (f" `{source[line - 1].strip()}`" if line <= len(source) else "") for line in lines]
        place = " at " + ", through ".join(quotes) if quotes else ""
        return Hazard(self.kind, f"{self.detail} ({opcode}{place})", lines[0] if lines else None)


def unsupported(what: str) -> Hazard:
    return Hazard("unsupported", f"the emulator does not model {what}")
