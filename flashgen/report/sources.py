"""Finds the winners' CUDA sources without compiling, and highlights them."""

import functools
import itertools
from typing import NamedTuple

from markupsafe import Markup
from pygments.lexers.c_like import CudaLexer
from pygments.token import Token

from flashgen import resources
from flashgen.cache import Cache, Winner, binaries
from flashgen.kernels import stored_variant

_LEXER = CudaLexer()
_STYLES = {
    Token.Comment.Preproc: "p",
    Token.Comment: "c",
    Token.Keyword.Type: "t",
    Token.Keyword: "k",
    Token.Name.Builtin: "k",
    Token.String: "s",
    Token.Number: "n",
}


class Source(NamedTuple):
    text: str  # empty if there is none
    note: str


class Sources:
    def __init__(self, cache: Cache) -> None:
        roots = resources.TUNED, cache.path
        self._built = {
            str(meta["sha256"].get("cubin")): (root, name) for root in roots for name, meta in binaries.metas(root)
        }

    def of(self, winner: Winner) -> Source:
        """Returns the source of the winner's cubin, or without one, its config under today's templates."""
        place = self._built.get(str(winner.cubin_sha256))
        if place and (binary := binaries.load(*place)):
            return Source(binary.source, "This is the source of the cubin that won.")
        try:
            variant = stored_variant(winner.problem, winner.gpu, winner.config)
        except (ArithmeticError, TypeError):  # the record's figures for its GPU are nonsense
            variant = None
        if variant is None:
            return Source(
                "", "Its cubin is not in the cache, and today's templates have no such config: tune it again."
            )
        note = "Its cubin is not in the cache, so this comes from today's templates"
        changed = "" if variant.config == winner.config else f", whose knobs have changed: it is now {variant}"
        return Source(variant.source, f"{note}{changed}.")


@functools.lru_cache(maxsize=2**14)
def highlight(line: str) -> Markup:
    """Highlights one line. Kernels share most lines, so this caches well, and no template has a multi-line comment."""
    styled = (
        (next((style for kind, style in _STYLES.items() if token in kind), ""), text)
        for _, token, text in _LEXER.get_tokens_unprocessed(line + "\n")
    )
    runs = itertools.groupby(styled, key=lambda piece: piece[0])
    pieces = ((style, "".join(text for _, text in run).rstrip("\n")) for style, run in runs)
    return Markup().join(
        Markup('<i class="{}">{}</i>').format(style, text) if style else text for style, text in pieces
    )
