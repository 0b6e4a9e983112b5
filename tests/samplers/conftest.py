import pytest

from tests.samplers.kit import KINDS


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """Each test has a cache of its own, and is one rank of one unless it says otherwise."""
    monkeypatch.setenv("LHOTSE_SAMPLERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    return tmp_path / "cache"


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param
