"""The backward kernels of the three families."""

from flashgen.kernels.backward.mma import MmaBackward
from flashgen.kernels.backward.simt import SimtBackward
from flashgen.kernels.backward.wgmma import WgmmaBackward

__all__ = ["MmaBackward", "SimtBackward", "WgmmaBackward"]
