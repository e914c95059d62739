"""The check, before their first use, of the kernels that append, merge, or build a block mask."""

import functools
from collections.abc import Callable

from flashgen.cache import Cache
from flashgen.checking import Verdict, Worker, stored_verdict, verify_builder, verify_copies
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import DeviceError, KernelError, warn
from flashgen.runtime.selection import REGISTRY, copy_binary
from flashgen.settings import switch
from flashgen.spec.functions import UserFunction

_verdicts: dict[tuple[str, str], Verdict | None] = {}  # by device and cubin; None if it goes unchecked


def require_checked_copies(device: Device, cache: Cache, worker: Worker | None) -> None:
    """Raises KernelError if the kernels fail their check. During graph capture there is no `worker` to make one."""
    binary, remedy = copy_binary(device, cache), "call flashgen.warmup, or make one call,"
    _require("the append and merge kernels", remedy, verify_copies, worker, cache, device, binary)


def require_checked_builder(
    device: Device, cache: Cache, worker: Worker | None, binary: Binary, function: UserFunction
) -> None:
    """Does the same for the kernels that build a block mask from this function."""
    verify = functools.partial(verify_builder, function=function)
    _require("the kernels that build this block mask", "build it once", verify, worker, cache, device, binary)


def _require(
    kernels: str,
    remedy: str,
    verify: Callable[[Worker, Cache, Device, Binary], Verdict],
    worker: Worker | None,
    cache: Cache,
    device: Device,
    binary: Binary,
) -> None:
    key = device.name, binary.checksum
    with REGISTRY.choosing:
        verdict = _verdicts[key] if key in _verdicts else stored_verdict(cache, device, binary)
        if verdict is None and key not in _verdicts and switch("FLASHGEN_VERIFY", default=True):
            try:
                if worker is None:
                    raise DeviceError(f"a graph is being captured; {remedy} before that")
                verdict = verify(worker, cache, device, binary)
            except DeviceError as error:
                warn(f"{kernels} run without their first check on {device.gpu.name}: {error}")
        if worker:
            _verdicts[key] = verdict
    if verdict and not verdict.passed:
        raise KernelError(
            f"{kernels} failed their check on {device.gpu.name}: {verdict.reason}. "
            "Please report this, with the file from `flashgen doctor --report FILE`"
        )
