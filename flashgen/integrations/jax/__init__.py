"""flashgen's calls as custom calls of XLA. Importing this registers their target, "flashgen".

`flashgen.attention` does so when JAX first traces it. Import it yourself before running a program that was exported.
"""

import jax

from flashgen.errors import ArgumentError

if jax.__version_info__ < (0, 10):
    raise ArgumentError(
        f"JAX is version {jax.__version__}, and flashgen needs 0.10 under jit, grad or vmap: "
        "upgrade it, or make the call outside them"
    )

from flashgen.integrations.jax import batching as batching
from flashgen.integrations.jax import derivatives as derivatives

__all__: list[str] = []
