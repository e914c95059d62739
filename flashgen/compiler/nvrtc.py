"""NVRTC: CUDA source in; PTX, a cubin and ptxas's resource report out."""

import ctypes
import functools
import hashlib
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flashgen.errors import CompileError

# Line information lets the emulator and profilers name a source line. It does not change the machine code.
_OPTIONS = ("--std=c++17", "--generate-line-info", "--ptxas-options=-v")
_CUDA_12_PACKAGE = '"nvidia-cuda-nvrtc-cu12>=12.8"'
_CUDA_13_PACKAGE = '"nvidia-cuda-nvrtc>=13.0.88,<13.3"'


@dataclass(frozen=True, repr=False)
class Binary:
    """A compiled source. `key` is a hash of all that went into it; `log` is what the compiler said."""

    key: str
    source: str
    ptx: str
    cubin: bytes
    log: str

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)), default=0)

    @property
    def spill_bytes(self) -> int:
        """Local memory a thread uses, for spilled registers or for arrays that could not stay in registers."""
        return max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", self.log)), default=0)

    @property
    def flaw(self) -> str | None:
        """Why the binary is slower than its source. A C75xx message says that ptxas ignored setmaxnreg or serialised
        the wgmmas, and is only a note: the compile succeeds."""
        if message := re.search(r"\(?C75\d\d.*", self.log):
            return f"ptxas says {message[0]}"
        return f"it spills {self.spill_bytes} bytes a thread" if self.spill_bytes else None

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.cubin).hexdigest()

    def __repr__(self) -> str:
        return f"<Binary {self.key}>"


def _call(function: str, *arguments: object) -> Any:
    from cuda.bindings import nvrtc

    try:
        status, *results = getattr(nvrtc, function)(*arguments)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise CompileError(f"NVRTC could not be loaded ({reason}): pip install {_CUDA_13_PACKAGE}") from None
    if status:
        raise CompileError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    """The major and minor version of the NVRTC in use. The first call settles which one that is."""
    major, minor = _call("nvrtcVersion")
    return major, minor


def require_driver(driver_major: int) -> None:
    """Make sure that a driver of this CUDA major version can load what NVRTC will produce."""
    if driver_major < 12:
        raise CompileError(f"the NVIDIA driver is too old (CUDA {driver_major}): install driver 580 or later")
    if driver_major == 12 and not nvrtc_version.cache_info().currsize:
        _prefer_nvrtc_12()
    version = nvrtc_version()
    if version[0] > driver_major or version < (12, 8):
        package = _CUDA_12_PACKAGE if driver_major == 12 else _CUDA_13_PACKAGE
        raise CompileError(
            f"NVRTC {version[0]}.{version[1]} does not fit a CUDA {driver_major} driver: "
            f"pip install {package}, or install driver 580 or later"
        )


def _prefer_nvrtc_12() -> None:
    """The bindings take an NVRTC that is already loaded, and otherwise the newest."""
    nvidia = find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        library = Path(folder, "cuda_nvrtc", "lib", "libnvrtc.so.12")
        if library.exists():
            ctypes.CDLL(str(library))
            return


def binary_key(source: str, target: str) -> str:
    """The name of the binary that `compile_source` would give."""
    return hashlib.sha256(repr((source, target, _OPTIONS, nvrtc_version())).encode()).hexdigest()[:20]


def _fetch(program: object, part: str) -> bytes:
    buffer = bytes(_call(f"nvrtcGet{part}Size", program))
    _call(f"nvrtcGet{part}", program, buffer)
    return buffer


def _fetch_text(program: object, part: str) -> str:
    return _fetch(program, part).rstrip(b"\0").decode(errors="replace")


def _in_source(message: str, program: object) -> str:
    """ptxas names a line of the PTX, as for a slip in inline assembly. The last `.loc` before it names the source's."""
    if not (place := re.match(r"ptxas .*?, line (\d+); ", message)):
        return message
    before = "\n".join(_fetch_text(program, "PTX").split("\n")[: int(place[1])])
    lines = re.findall(r"\.loc\s+1 (\d+)", before)
    return (f"kernel.cu({lines[-1]}): " if lines else "") + "ptxas " + message[place.end() :]


@functools.lru_cache(maxsize=64)
def compile_source(source: str, target: str) -> Binary:
    """Compile for a real architecture such as "sm_80". Threads may call this side by side."""
    options = [*_OPTIONS, f"--gpu-architecture={target}"]
    if nvrtc_version() >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache starts the driver, and a hit loses ptxas's report
    # An absolute name keeps the working directory out of the line information, and so out of the cubin.
    program = _call("nvrtcCreateProgram", source.encode(), b"/kernel.cu", 0, [], [])
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        except CompileError as error:
            lines = _fetch_text(program, "ProgramLog").splitlines()
            cause = next((line.strip("/ ") for line in lines if "error" in line or "fatal" in line), str(error))
            raise CompileError(f"NVRTC refused the kernel for {target}: {_in_source(cause, program)}") from None
        ptx, log = _fetch_text(program, "PTX"), _fetch_text(program, "ProgramLog")
        return Binary(binary_key(source, target), source, ptx, _fetch(program, "CUBIN"), log)
    finally:
        _call("nvrtcDestroyProgram", program)
