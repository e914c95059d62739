"""The two levels of the correctness check."""

from typing import Literal

Level = Literal["short", "full"]
