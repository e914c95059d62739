"""The backward kernels of the four families."""

from flashgen.kernels.backward.mma import MmaBackward
from flashgen.kernels.backward.simt import SimtBackward
from flashgen.kernels.backward.tcgen05 import Tcgen05Backward
from flashgen.kernels.backward.wgmma import WgmmaBackward

__all__ = ["MmaBackward", "SimtBackward", "Tcgen05Backward", "WgmmaBackward"]
