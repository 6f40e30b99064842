import itertools
import linecache
import textwrap

import pytest

from lm.ideas.chosen import Choice, Ideas
from lm.plugins import decorators
from lm.plugins.catalog import Catalog

HEADER = """\
import random

import lm
import torch
import torch.nn.functional as F
from torch import nn


class Part(nn.Module):
    def __init__(self, inner, function, **starts):
        super().__init__()
        self.inner, self.function = inner, function
        for name, start in starts.items():
            setattr(self, name, nn.Parameter(torch.as_tensor(start)))

    def forward(self, x, context):
        return self.function(self, self.inner(x, context), context)


def wrap(model, function, **starts):
    for block in model.blocks:
        block.attention = Part(block.attention, function, **starts)


"""


@pytest.fixture
def plugin(tmp_path):
    """Write a plug-in whose ideas have these bodies. `wrap(model, lambda part, y, context: ...)` edits attention."""
    numbers = itertools.count()

    def write(file=None, **bodies):
        ideas = (
            f"@lm.idea\ndef {name}(model):\n{textwrap.indent(body, '    ')}\n\n\n" for name, body in bodies.items()
        )
        path = tmp_path / (file or f"plugin{next(numbers)}.py")
        path.write_text(HEADER + "".join(ideas), encoding="utf-8")
        return path

    return write


@pytest.fixture
def ideas(plugin):
    """Built-in ones by name, and others from their bodies."""

    def make(*built_in, seed=0, **bodies):
        catalog = Catalog([plugin(**bodies)] if bodies else [])
        found = {name: catalog.idea(name) for name in (*built_in, *bodies)}
        return Ideas({name: Choice(idea, idea.bind({})) for name, idea in found.items()}, seed)

    return make


@pytest.fixture(autouse=True)
def no_ideas_left_behind(monkeypatch):
    monkeypatch.setattr(decorators, "_registers", [{}])
    monkeypatch.setattr(linecache, "cache", {})
    decorators.source_lines.clear()
