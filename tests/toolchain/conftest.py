import pytest

from onnxopt.custom_ops.cuda.jit import toolkit


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXOPT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cleared_toolkit_cache():
    toolkit.find_toolkit.cache_clear()
    yield
    toolkit.find_toolkit.cache_clear()
