"""What flashgen raises and warns. Every message names the cause and, where there is one, the remedy."""

import warnings


class FlashgenError(Exception):
    """The base of every error that flashgen raises."""


class ArgumentError(FlashgenError, ValueError):
    """An argument is wrong, or asks for something that flashgen does not serve."""


class CompileError(FlashgenError):
    """NVRTC is missing, does not fit the driver, or refused a source."""


class DeviceError(FlashgenError):
    """The device is missing, or refused a call."""


class DeviceMemoryError(DeviceError):
    """The device has too little free memory."""


class KernelRefusedError(DeviceError):
    """The driver refused a kernel's module or launch, for a reason that lies in the kernel and not in the machine."""


class KernelError(FlashgenError):
    """A kernel gave a wrong result, crashed, hung or broke a rule of the hardware."""


class CacheError(FlashgenError):
    """The cache lacks something that the call may not make."""


class FlashgenWarning(UserWarning):
    """Something went wrong that did not change the result."""


def warn(message: str) -> None:
    warnings.warn(message, FlashgenWarning, stacklevel=3)
