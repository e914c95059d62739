"""A kernel as C: its source, its cubin, and a launcher that needs only the CUDA driver."""

from flashgen.export.bundle import bundle, check_name
from flashgen.export.folder import Folder, exported_for

__all__ = ["Folder", "bundle", "check_name", "exported_for"]
