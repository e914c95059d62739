"""The package metadata that libraries read to learn whether flash-attn is installed, and in which version."""

import importlib.metadata
import os
from pathlib import Path


class DropInDistribution(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str, modules: list[str]) -> None:
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: flashgen's drop-in\n",
            "top_level.txt": "\n".join(modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
