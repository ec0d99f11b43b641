import pytest

from onnxopt.custom_ops.support import tuning_records


@pytest.fixture(autouse=True)
def records_directory(tmp_path, monkeypatch):
    """The user's records, which start empty."""
    monkeypatch.setenv(tuning_records.DIRECTORY_VARIABLE, str(tmp_path / "records"))
    return tmp_path / "records"
