from tests.cli.conftest import caches, flashgen

__all__ = ["caches", "flashgen"]
