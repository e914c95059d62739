"""Reports the searches in a cache as one self-contained HTML page."""

from flashgen.report.history import History, histories
from flashgen.report.page import as_json, is_unedited_page, render_page

__all__ = ["History", "as_json", "histories", "is_unedited_page", "render_page"]
