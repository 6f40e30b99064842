"""Finding plug-ins, typing their options, and telling when their code has changed."""

import functools
import linecache
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lm
from lm.cli import main
from lm.plugins.catalog import Catalog
from lm.plugins.loading import loaded
from lm.plugins.snapshot import read_file

SOURCE = '''\
import lm
import helper
from torch import nn

START = 0.5


class Gain(nn.Module):
    def forward(self, x):
        return START * helper.double(x)


def unrelated():
    return 1


@lm.idea
def gain(model, size: int = 1):
    """Scale the last norm."""
    model.norm = nn.Sequential(model.norm, Gain())


@lm.idea
def other(model):
    unrelated()
'''


@pytest.fixture
def fingerprint(tmp_path):
    def of(source=SOURCE, helper="def double(x):\n    return 2 * x\n", encoding="utf-8", newline=None):
        (tmp_path / "mine.py").write_text(source, encoding=encoding, newline=newline)
        (tmp_path / "helper.py").write_text(helper)
        return Catalog([tmp_path / "mine.py"]).idea("gain").fingerprint

    return of


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("Scale the last norm.", "Another docstring.", False),
        ("START = 0.5", "START = (0.50)  # a comment\n\n", False),
        ("from torch import nn", "import torch.nn as nn\nimport math", False),
        ("return 1", "return 2", False),
        ("    unrelated()", "    model.norm = None", False),
        ("START = 0.5", "START = 0.6", True),
        ("START * helper", "START + helper", True),
        ("size: int = 1", "size: int = 2", True),
        ("def unrelated", "Gain.extra = 1\ndef unrelated", True),
    ],
)
def test_only_an_edit_that_the_idea_can_feel_counts(fingerprint, old, new, counts):
    assert (fingerprint() != fingerprint(SOURCE.replace(old, new))) == counts


def test_the_users_other_files_count_and_are_read_afresh(fingerprint, tmp_path):
    first, old = fingerprint(), Catalog([tmp_path / "mine.py"]).idea("gain")
    assert fingerprint(helper="def double(x):\n    return 2 * x  # twice\n") == first
    assert fingerprint(helper="def double(x):\n    return 3 * x\n") != first
    new = Catalog([tmp_path / "mine.py"]).idea("gain")
    assert [loaded(pickle.loads(pickle.dumps(idea)).code).module.helper.double(1) for idea in (old, new)] == [2, 3]


def test_a_library_elsewhere_on_the_path_is_not_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/theirs.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    for number in range(300):
        (tmp_path / f"chain{number}.py").write_text(f"import theirs, chain{number + 1}" * (number < 299))
    assert [module.name for module in read_file(tmp_path / "chain298.py").helpers] == ["chain299"]
    with pytest.raises(lm.UserError, match="over 200 files"):
        read_file(tmp_path / "chain0.py")


def test_a_file_is_the_same_however_it_was_saved(fingerprint):
    assert fingerprint(encoding="utf-8-sig", newline="\r\n") == fingerprint()


@pytest.mark.parametrize("has_init", [True, False])
def test_a_module_of_a_package_can_be_a_plugin(tmp_path, monkeypatch, has_init):
    monkeypatch.chdir(tmp_path)
    Path("my_lab").mkdir()
    if has_init:
        Path("my_lab/__init__.py").touch()
    Path("my_lab/sizes.py").write_text("WIDTH = 3")
    Path("my_lab/wide.py").write_text("import lm\nfrom .sizes import WIDTH\n@lm.idea\ndef wide(model): return WIDTH")
    by_name, by_path = (Catalog([plugin]).idea("wide") for plugin in ("my_lab.wide", "my_lab/wide.py"))
    assert (by_name.function(None), by_name.fingerprint) == (3, by_path.fingerprint)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"def broken(:\n", "mine.py, line 1 is not valid Python"),
        (b"\nimport nothing_of_the_kind\n", r'No module named .*\n.*mine.py", line 2'),
        (b"import sys\nsys.exit(3)\n", "SystemExit"),
        (b"import lm\nlm.fit()\n", "__main__"),
        (b"import lm\n@lm.idea\nclass Mine: ...\n", "a function made with def"),
        (b"def mine(model): ...\n", "Put @lm.idea on that function"),
        ("# caf\xe9".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_plugin_is_refused(tmp_path, text, expected):
    (tmp_path / "mine.py").write_bytes(text)
    with pytest.raises(lm.UserError, match=expected):
        Catalog([tmp_path / "mine.py"]).idea("mine")


def test_two_plugins_cannot_define_one_name_but_one_can_shadow_ours(tmp_path, capsys):
    files = [tmp_path / "one.py", tmp_path / "other.py"]
    for cap, file in enumerate(files):
        file.write_text(f"import lm\n@lm.idea\ndef softcap(model): model.cap = {cap}")
    with pytest.raises(lm.UserError, match="both define the idea softcap"):
        Catalog(files)
    assert not Catalog(files[:1]).idea("softcap").built_in
    assert "in place of the built-in" in capsys.readouterr().err
    assert Catalog().idea("softcap").built_in


@pytest.fixture
def idea_with(tmp_path):
    def idea_with(arguments):
        header = "from typing import Literal\nimport lm, torch\n@lm.idea\n"
        (tmp_path / "mine.py").write_text(f"{header}def mine(model, {arguments}): locals()")
        return Catalog([tmp_path / "mine.py"]).idea("mine")

    return idea_with


EVERY_KIND = "a=1, b: float = 0, c: int | None = None, d: Literal['x', 'y'] = 'x', e=(1, 2), f=print"


def test_options_are_typed_by_annotation_or_default(idea_with):
    idea = idea_with(EVERY_KIND)
    bound = idea.bind({"a": 2.0, "c": 3, "e": [4]})
    assert repr(bound) == repr({"a": 2, "b": 0.0, "c": 3, "d": "x", "e": [4]})
    assert idea.options["e"].passed([4]) == (4,)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"a": 0.5}, "`a: float`"),
        ({"b": True}, "a number"),
        ({"b": float("nan")}, "a number"),
        ({"c": {"x": 1}}, "a whole number or null"),
        ({"d": "z"}, "one of x, y"),
        ({"e": 1}, "a list"),
        ({"g": 1}, "a, b"),
    ],
)
def test_a_bad_option_is_refused(idea_with, given, expected):
    with pytest.raises(lm.UserError, match=expected):
        idea_with(EVERY_KIND).bind(given)


def test_pydantic_converts_numbers_but_never_to_or_from_a_boolean(idea_with):
    idea = idea_with("on=False, name='', sizes: list[int] = (), dtype: torch.dtype = 'half', top=float('inf')")
    bound = idea.bind({"name": 3, "sizes": [2.0]})
    assert repr(bound) == repr({"on": False, "name": "3", "sizes": [2], "dtype": "half", "top": float("inf")})
    for given in {"on": 1}, {"on": "yes"}, {"sizes": [True]}, {"name": True}:
        with pytest.raises(lm.UserError, match="is not valid"):
            idea.bind(given)


def test_setting_an_option_that_is_never_read_is_pointed_out(fingerprint, tmp_path, capsys):
    fingerprint()
    for size in 1, 2:
        Catalog([tmp_path / "mine.py"]).idea("gain").bind({"size": size})
        assert ("ideas.gain.size does nothing" in capsys.readouterr().err) == (size == 2)


def test_lm_ideas_lists_options_and_first_lines(fingerprint, tmp_path, capsys):
    fingerprint()
    main(["ideas", "--plugin", str(tmp_path / "mine.py")])
    listed = capsys.readouterr().out
    assert "mine.py)\n    Scale the last norm.\n    size=1\n" in listed
    assert "ideas.softcap\n" in listed


CELLS = [
    "import lm, torch\nfrom torch import nn\nSTART = 0.5\nx = model = object()",
    "class Gain(nn.Module):\n    def forward(self, x):\n        return START * x",
    "@lm.idea\ndef gain(model):\n    return Gain()",
]


def from_cells(cells, with_source=True):
    namespace = {"__name__": "__main__"}
    for cell in cells:
        name = f"<ipython-input-{len(linecache.cache)}>" if with_source else "<stdin>"
        linecache.cache[name] = 0, None, cell.splitlines(keepends=True) * with_source, name
        exec(compile(cell, name, "exec"), namespace)
    return Catalog().idea("gain")


@pytest.mark.parametrize("with_source", [True, False])
def test_an_idea_of_a_notebook_is_copied_as_it_is_now(with_source, tmp_path):
    made = functools.partial(from_cells, with_source=with_source)
    plain = made(CELLS)
    assert bool(plain.pickled) != with_source
    assert made(CELLS).fingerprint == plain.fingerprint
    changes = {"START = 2.0": 2, "START = torch.tensor(3.0)": 3, "Gain.forward = lambda self, x: 4 * x": 4}
    changes[CELLS[1].replace("*", "+")] = 1.5
    for change, expected in changes.items():
        idea = made([*CELLS, change])
        (tmp_path / "copy.py").write_text(idea.code.main.text)
        copy = Catalog([tmp_path / "copy.py"]).idea("gain")
        assert copy.function(None)(torch.tensor(1.0)) == expected
        assert copy.fingerprint == idea.fingerprint != plain.fingerprint


def test_a_notebooks_idea_is_that_of_a_file_with_the_same_code(tmp_path):
    (tmp_path / "mine.py").write_text("\n".join(CELLS).replace("x = model = object()", ""))
    assert from_cells(CELLS).fingerprint == Catalog([tmp_path / "mine.py"]).idea("gain").fingerprint


@pytest.mark.parametrize(
    ("imported", "called", "with_source"),
    [("import far_lab.sizes", "far_lab.sizes.width", True), ("from far_lab.sizes import width", "width", False)],
)
def test_the_copy_of_a_notebooks_idea_runs_without_its_helper(imported, called, with_source, tmp_path):
    (tmp_path / "far_lab").mkdir()
    (tmp_path / "far_lab/sizes.py").write_text("def width(): return 3")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        idea = from_cells([f"import lm\n{imported}", f"@lm.idea\ndef gain(model): return {called}()"], with_source)
    del sys.modules["far_lab"], sys.modules["far_lab.sizes"]
    (tmp_path / "far_lab/sizes.py").unlink()
    assert bool(idea.pickled) != with_source
    assert loaded(replace(idea.code, main=replace(idea.code.main, file="copy.py"))).module.gain(None) == 3


@pytest.mark.parametrize(("with_source", "expected"), [(True, "6b5e94a906da"), (False, "10d20dccf749")])
def test_stored_runs_can_still_recognise_a_notebooks_idea(with_source, expected):
    if not with_source and sys.version_info[:2] != (3, 11):
        pytest.skip("a pickled idea's fingerprint follows Python's bytecode")
    assert from_cells(CELLS, with_source).fingerprint == expected


def test_stored_runs_can_still_recognise_a_files_idea(fingerprint):
    assert fingerprint() == "0edeafaf89ee"
