"""What the searches in a cache found, as one self-contained page."""

from flashgen.report.history import History, histories
from flashgen.report.page import as_json, render_page

__all__ = ["History", "as_json", "histories", "render_page"]
