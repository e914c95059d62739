"""The binaries that a problem's calls may need besides its attention kernel."""

from flashgen.kernels.block_mask import BUILDER_NAME, builder_source
from flashgen.kernels.copy import COPY_NAME, copy_source
from flashgen.problem import Problem


def helper_sources(problem: Problem) -> dict[str, str]:
    """Returns each source by its name in the cache. The first has every copy, conversion, append and merge."""
    sources = {COPY_NAME: copy_source()}
    if problem.block_mask and problem.mask_mod:
        sources[BUILDER_NAME] = builder_source(problem.mask_mod)
    return sources
