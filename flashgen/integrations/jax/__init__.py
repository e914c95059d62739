"""flashgen's calls as custom calls of XLA. Importing this registers their target, "flashgen".

`flashgen.attention` does so when JAX first traces it. Import it yourself before running a program that was exported.
"""

from flashgen.integrations.jax import batching as batching
from flashgen.integrations.jax import derivatives as derivatives

__all__: list[str] = []
