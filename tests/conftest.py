import os
import re
import sys

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# The hub client passes this to poll(), which overflows past 2^31 milliseconds.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86400))
os.environ["ONNXOPT_TUNING_DIR"] = os.devnull  # ignores the developer's tuning records

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def run_cli(monkeypatch, capfd, tmp_path):
    """Runs a command line in a temporary directory, and returns its status, stdout and stderr.

    Progress lines are removed from stderr, unless `keeps_progress`.
    """
    from onnxopt.cli import app as cli

    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, keeps_progress=False):
        monkeypatch.setattr(sys, "argv", ["onnxopt", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        stdout, stderr = capfd.readouterr()
        if not keeps_progress:
            stderr = re.sub(r"(?m)^\[ *[\d.]+ s\] .*\n", "", stderr)
        return exit_info.value.code, stdout, stderr

    return run_cli
