import pytest

from tests.release.fixtures import RELEASES


@pytest.fixture(params=RELEASES, scope="module")
def release(request):
    return request.param


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The working folder, with the cache in `cache`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLASHGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path
