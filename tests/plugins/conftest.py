import linecache

import pytest

from lm.plugins import decorators


@pytest.fixture(autouse=True)
def no_ideas_left_behind(monkeypatch):
    monkeypatch.setattr(decorators, "_registers", [{}])
    monkeypatch.setattr(linecache, "cache", {})
    decorators.source_lines.clear()
