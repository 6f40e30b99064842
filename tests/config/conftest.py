from dataclasses import asdict
from pathlib import Path

import pytest
from helpers import config_of

from lm.storage.folder import RunFolder


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Makes files in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
        return Path(name)

    return write


@pytest.fixture
def stored(write):
    """Makes a folder that holds a config as a run does."""

    def stored(*words, name="run", **replaced):
        folder = RunFolder(write(f"{name}/manifest.json", "{}").parent)
        folder.write_config(asdict(config_of(*words)) | replaced)
        return folder.path / "config.yaml"

    return stored
