"""The README and the manual, parsed as GitHub parses them."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


class Block(NamedTuple):
    kind: str
    text: str
    line: int  # of its opening fence, from 1


class Page:
    def __init__(self, path):
        self.path = ROOT / path
        text = self.path.read_text(encoding="utf-8")
        self.lines = text.splitlines()
        tokens = MarkdownIt("commonmark").enable("table").parse(text)
        spans = [span for token in tokens for span in token.children or ()]
        self.blocks = [
            Block(token.info if token.type == "fence" else "indented", token.content, token.map[0] + 1)
            for token in tokens
            if token.type in ("fence", "code_block")
        ]
        self.code = [span.content for span in spans if span.type == "code_inline"]
        self.links = [span.attrs[name] for span in spans for name in ("href", "src") if name in span.attrs]
        headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
        self.anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def scripts(self):
        return [block.text for block in self.blocks if block.kind == "sh"]


def clone(folder):
    """As much of a clone as an install needs."""
    for name in ("flashgen", "templates", "tuned/winners"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
