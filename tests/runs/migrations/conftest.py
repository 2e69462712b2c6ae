import json
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Extract an archive into the working directory, and return its `expected.json`."""

    def extract(name):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("expected.json").read_text())

    return extract
