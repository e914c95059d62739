"""The modules that `install()` offers under flash-attn's names, and the finder that offers them."""
