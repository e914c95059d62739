"""flashgen's calls as PyTorch ops. Importing this registers them under `torch.ops.flashgen`.

`flashgen.attention` does so when it needs them. Import it yourself before loading a program that was exported.
"""

from flashgen.integrations.torch import ops

__all__ = ["ops"]
