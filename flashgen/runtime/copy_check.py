"""The check of the append and merge kernels before their first use."""

import warnings

from flashgen.cache import Cache
from flashgen.checking import Verdict, Worker, stored_verdict, verify_copies
from flashgen.devices import Device
from flashgen.errors import DeviceError, FlashgenWarning, KernelError
from flashgen.runtime.selection import REGISTRY, copy_binary
from flashgen.settings import switch

_verdicts: dict[tuple[str, str], Verdict | None] = {}  # by device and cubin; None if it goes unchecked


def require_checked_copies(device: Device, cache: Cache, worker: Worker | None) -> None:
    """Raises KernelError if the kernels fail their check. During graph capture there is no `worker` to make one."""
    binary = copy_binary(device, cache)
    key = device.name, binary.checksum
    with REGISTRY.choosing:
        verdict = _verdicts[key] if key in _verdicts else stored_verdict(cache, device, binary)
        if verdict is None and key not in _verdicts and switch("FLASHGEN_VERIFY", default=True):
            try:
                if worker is None:
                    raise DeviceError("a graph is being captured; call flashgen.warmup, or make one call, before that")
                verdict = verify_copies(worker, cache, device, binary)
            except DeviceError as error:
                message = f"the append and merge kernels run without their first check on {device.gpu.name}: {error}"
                warnings.warn(message, FlashgenWarning, stacklevel=2)
        if worker:
            _verdicts[key] = verdict
    if verdict and not verdict.passed:
        raise KernelError(
            f"the append and merge kernels failed their check on {device.gpu.name}: {verdict.reason}. "
            "Please report this, with the file from `flashgen doctor --report FILE`"
        )
