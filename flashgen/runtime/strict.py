"""The error of a process that may not compile. It has the command that builds what is missing."""

import os
import shlex
import subprocess

from flashgen.cache import Cache
from flashgen.cache.problem_files import ListedProblem
from flashgen.devices.names import name_for
from flashgen.errors import CacheError
from flashgen.gpus import Gpu


def not_built(what: str, entry: ListedProblem, gpu: Gpu, cache: Cache) -> CacheError:
    """The command needs no file and no variable, so it works from any folder."""
    words = "flashgen", "cache", "build", "--problems", entry.to_line(), "--device", name_for(gpu)
    command = (subprocess.list2cmdline if os.name == "nt" else shlex.join)([*words, "--cache", str(cache.path)])
    tuning = " (flashgen tune takes the same options)" if entry.is_call and not entry.config else ""
    return CacheError(
        f"FLASHGEN_STRICT is set and {cache.path} has no {what} on {gpu.name}: "
        f"run `{command}`{tuning}, or unset FLASHGEN_STRICT"
    )
