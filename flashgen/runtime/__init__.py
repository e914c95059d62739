"""The run-time path: from the caller's arrays to a launch on the caller's stream."""

from flashgen.runtime.arrays import DLPackArray
from flashgen.runtime.gradients import Gradients
from flashgen.runtime.kernel import Kernel

__all__ = ["DLPackArray", "Gradients", "Kernel"]
