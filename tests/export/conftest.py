from tests.cli.conftest import caches, flashgen  # noqa: F401
