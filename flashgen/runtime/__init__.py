"""The run-time path: from the caller's arrays to a launch on the caller's stream."""

from flashgen.runtime.arrays import DLPackArray
from flashgen.runtime.dispatch import Gradients
from flashgen.runtime.functions import attention, attention_backward, attention_varlen, attention_with_kvcache
from flashgen.runtime.kernel import Kernel, load
from flashgen.runtime.warming import warmup

__all__ = [
    "DLPackArray",
    "Gradients",
    "Kernel",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_with_kvcache",
    "load",
    "warmup",
]
