"""This package turns a template into a cubin, with no GPU and no CUDA toolkit."""

from flashgen.compiler.library import require_driver
from flashgen.compiler.nvrtc import Binary, binary_key, compile_source, nvrtc_version
from flashgen.compiler.render import render

__all__ = ["Binary", "binary_key", "compile_source", "nvrtc_version", "render", "require_driver"]
