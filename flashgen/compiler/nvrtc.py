"""NVRTC compiles CUDA source to PTX and a cubin, with ptxas's report of its resources."""

import contextlib
import ctypes
import functools
import hashlib
import re
from dataclasses import dataclass

from flashgen.compiler.library import Nvrtc, current_nvrtc
from flashgen.errors import CompileError
from flashgen.forks import fork_guard

# Line information lets the emulator and profilers name a source line. It does not change the machine code.
_OPTIONS = ("--std=c++17", "--generate-line-info", "--ptxas-options=-v")
# A warning may have these words in it too, and so may the indented source line that it quotes.
_ERROR = re.compile(r"(?!  ).*\b(error|fatal)( #\S+)? *:")


@dataclass(frozen=True, repr=False)
class Binary:
    """This is a compiled source. `key` is a hash of all that went into it, and `log` is what the compiler said."""

    key: str
    source: str
    ptx: str
    cubin: bytes
    log: str

    @property
    def target(self) -> str | None:
        """Returns the architecture that the PTX names."""
        found = re.search(r"^\.target (sm_\w+)", self.ptx, re.MULTILINE)
        return found[1] if found else None

    @property
    def registers(self) -> int:
        """Returns the attention kernel's count. The small kernels around it count only in a binary that has none."""
        main = re.findall(r"entry function 'attention_.*?Used (\d+) registers", self.log, re.DOTALL)
        return max(map(int, main or re.findall(r"Used (\d+) registers", self.log)), default=0)

    @property
    def spill_bytes(self) -> int:
        """Returns a thread's local memory, which holds spilled registers and arrays that could not stay in them."""
        return max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", self.log)), default=0)

    @property
    def ptxas_warning(self) -> str | None:
        """Returns why the binary is slower than its source, or None. A C75xx message says that ptxas ignored
        setmaxnreg or serialised the wgmmas. It is only a note, and the compile succeeds."""
        if message := re.search(r"\(?C75\d\d.*", self.log):
            return f"ptxas says {message[0]}"
        return f"it spills {self.spill_bytes} bytes a thread" if self.spill_bytes else None

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.cubin).hexdigest()

    def __repr__(self) -> str:
        return f"<Binary {self.key}>"


class _Program:
    def __init__(self, library: Nvrtc, source: str) -> None:
        self._library, self._handle = library, ctypes.c_void_p()
        # An absolute name keeps the working directory out of the line information, and so out of the cubin.
        library.call("nvrtcCreateProgram", ctypes.byref(self._handle), source.encode(), b"/kernel.cu", 0, None, None)

    def compile(self, options: list[str]) -> None:
        array = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        self._library.call("nvrtcCompileProgram", self._handle, len(options), array)

    def fetch(self, part: str) -> bytes:
        size = ctypes.c_size_t()
        self._library.call(f"nvrtcGet{part}Size", self._handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._library.call(f"nvrtcGet{part}", self._handle, buffer)
        return buffer.raw

    def text(self, part: str) -> str:
        # A log has a NUL in the middle too, when ptxas fails after its report.
        return self.fetch(part).replace(b"\0", b"").decode(errors="replace")

    def close(self) -> None:
        self._library.call("nvrtcDestroyProgram", ctypes.byref(self._handle))


def nvrtc_version() -> tuple[int, int]:
    """Returns the major and minor version of the NVRTC in use."""
    return current_nvrtc().version


def binary_key(source: str, target: str) -> str:
    """Returns the key of the binary that `compile_source` would give."""
    return _key(source, target, nvrtc_version())


def _key(source: str, target: str, version: tuple[int, int]) -> str:
    return hashlib.sha256(repr((source, target, _OPTIONS, version)).encode()).hexdigest()[:20]


def _in_source(message: str, program: _Program) -> str:
    """ptxas names a line of the PTX, as for bad inline assembly. The last `.loc` before it names the source's."""
    if not (place := re.match(r"ptxas .*?, line (\d+); ", message)):
        return message
    before = "\n".join(program.text("PTX").split("\n")[: int(place[1])])
    lines = re.findall(r"\.loc\s+1 (\d+)", before)
    return (f"kernel.cu({lines[-1]}): " if lines else "") + "ptxas " + message[place.end() :]


def compile_source(source: str, target: str) -> Binary:
    """Compiles for a real architecture such as "sm_80". Threads may call this side by side."""
    return _compile(current_nvrtc(), source, target)


@functools.lru_cache(maxsize=64)
def _compile(library: Nvrtc, source: str, target: str) -> Binary:
    options = [*_OPTIONS, f"--gpu-architecture={target}"]
    if library.version >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache starts the driver, and a hit loses ptxas's report
    with fork_guard(), contextlib.closing(_Program(library, source)) as program:
        try:
            program.compile(options)
        except CompileError as error:
            lines = program.text("ProgramLog").splitlines()
            cause = next((line.strip("/ ") for line in lines if _ERROR.match(line)), str(error))
            raise CompileError(f"NVRTC refused the kernel for {target}: {_in_source(cause, program)}") from None
        key = _key(source, target, library.version)
        return Binary(key, source, program.text("PTX"), program.fetch("CUBIN"), program.text("ProgramLog"))
