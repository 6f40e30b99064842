"""The code and the files that a run records are those that it uses."""

import os
import pickle
from pathlib import Path

import pytest
import torch
from helpers import job_of, small_model, train
from safetensors.torch import save_file

import lm
from lm.ideas.chosen import Choice
from lm.launch.running.in_process import train_here
from lm.plugins.catalog import Catalog
from lm.train import main

SCALE = """\
import importlib
from pathlib import Path

import lm
import torch
from safetensors.torch import load_file
{top}

@lm.idea
def {name}(model, file: str = "factor.txt"):
    {inside}
    model.factor = factor
    model.norm.weight.data *= factor
"""


def plugin(folder, inside, top="", name="scale"):
    Path(folder).mkdir(exist_ok=True)
    path = Path(folder, "mine.py")
    path.write_text(SCALE.format(top=top, name=name, inside=inside))
    return path


def set_factor(factor, folder="."):
    Path(folder, "lab").mkdir(parents=True, exist_ok=True)
    for name in "helper.py", "lab/helper.py":
        Path(folder, name).write_text(f"FACTOR = {factor}\n")
    Path(folder, "factor.txt").write_text(str(factor))
    save_file({"factor": torch.tensor(factor)}, Path(folder, "factor.safetensors"))


def factor_of(definition):
    model = small_model()
    Choice(pickle.loads(pickle.dumps(definition)), {})(model)
    return model.factor


IMPORTS = [
    "import helper; factor = helper.FACTOR",
    "import lab.helper; factor = lab.helper.FACTOR",
    "import lab.helper as helper; factor = helper.FACTOR",
    "from helper import FACTOR as factor",
    "from lab import helper; factor = helper.FACTOR",
]
BY_NAME = "factor = importlib.import_module('hel' + 'per').FACTOR"


@pytest.mark.parametrize("inside", IMPORTS)
def test_an_import_inside_a_function_gets_the_snapshot(inside, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    set_factor(2, tmp_path)
    definition = Catalog([plugin(tmp_path, inside)]).idea("scale")
    set_factor(30, tmp_path)
    assert factor_of(definition) == 2


@pytest.mark.parametrize("inside", [*IMPORTS, BY_NAME])
def test_two_plugins_keep_their_own_helpers_of_one_name(inside, tmp_path):
    set_factor(2, tmp_path / "a")
    set_factor(3, tmp_path / "b")
    catalog = Catalog([plugin(tmp_path / name, inside, name=name) for name in "ab"])
    assert [factor_of(catalog.idea(name)) for name in "abab"] == [2, 3, 2, 3]


@pytest.mark.parametrize(
    ("top", "inside"),
    [
        ("", BY_NAME),
        ("", "factor = float(Path(file).read_text())"),
        ("FACTOR = float(Path('factor.txt').read_text())", "factor = FACTOR"),
        ("", "factor = float(load_file('factor.safetensors')['factor'])"),
    ],
)
def test_a_file_that_an_idea_reads_is_part_of_the_run(small, top, inside):
    settings = *small, f"plugins={plugin('.', inside, top)}", "ideas.scale=true"
    set_factor(2)
    first = job_of(*settings)
    assert job_of(*settings).id == first.id
    set_factor(30)
    second = job_of(*settings)
    assert second.id != first.id
    assert factor_of(second.own_code.definitions["ideas.scale"]) == 30
    with pytest.raises(lm.UserError, match="was edited after this job"):
        train_here(first)


def test_a_file_that_an_idea_writes_is_not(small):
    inside = "factor = 2; open('log.txt', 'a').write('x'); Path('log.txt').read_text()"
    settings = *small, f"plugins={plugin('.', inside)}", "ideas.scale=true"
    assert job_of(*settings).id == job_of(*settings).id


def test_a_stored_run_says_when_its_file_has_changed(small, capsys):
    set_factor(2)
    path = plugin(".", "factor = float(Path(file).read_text())")
    run = train(*small, f"plugins={path}", "ideas.scale=true")
    lm.load(run.path, plugins=[path])
    assert "has changed" not in capsys.readouterr().err
    set_factor(3)
    lm.load(run.path, plugins=[path])
    assert "factor.txt, which an idea reads, has changed" in capsys.readouterr().err.replace("\n", "")
    with pytest.raises(SystemExit):
        main([f"run.extend={run.path}", "train.steps=12"])
    assert "The file factor.txt" in capsys.readouterr().err


def test_an_option_that_is_never_read_cannot_be_swept(small, capsys):
    with pytest.raises(SystemExit):
        main(["-m", *small, f"plugins={plugin('.', 'factor = 2')}", "ideas.scale.file=a,b"])
    assert "would train exactly the same runs" in capsys.readouterr().err


def test_an_idea_gets_a_credential_that_is_not_stored(small):
    inside = "import os; factor = 2; os.environ['SEEN_BY_IDEA'] = file"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEEN_BY_IDEA", "")
        job = job_of(*small, f"plugins={plugin('.', inside)}", "ideas.scale.file='http://localhost/a?token=s3cret'")
        assert os.environ["SEEN_BY_IDEA"].endswith("token=s3cret")
    assert "s3cret" not in repr(job.config)


def test_the_package_that_a_plugin_lies_in_is_part_of_the_run(small):
    settings = *small, f"plugins={plugin('lab', 'factor = FACTOR', 'from . import FACTOR')}", "ideas.scale=true"
    ids = set()
    for factor in 2, 30, 2:
        Path("lab/__init__.py").write_text(f"FACTOR = {factor}")
        ids.add(job_of(*settings).id)
    assert len(ids) == 2


def test_the_weights_beside_a_config_that_an_idea_reads_are_part_of_the_run(small):
    settings = (
        *small,
        f"plugins={plugin('.', 'factor = len(Path(file).read_text())')}",
        "ideas.scale.file=a/config.json",
    )
    set_factor(2, "a")
    Path("a/config.json").write_text("{}")
    first = job_of(*settings).id
    set_factor(30, "a")
    assert job_of(*settings).id != first
