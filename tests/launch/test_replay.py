"""`--config SWEEP` and confirm.yaml, in the hands of someone who has only the sweep's folder and the text."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import runs_in, same_weights

import lm
from lm.config.expand import expand
from lm.errors import UserError
from lm.storage.folder import RunFolder
from lm.storage.sweep_record import read_sweep_record
from lm.train import main

IDEA = """
import pathlib
import lm

pathlib.Path("ran").touch()

@lm.idea
def mine(model):
    next(model.parameters()).data.mul_(2)
"""


@pytest.fixture
def hand_over(small, text_folder, tmp_path, monkeypatch):
    """Run a sweep in the author's project, and go to a colleague who gets its folder and the text."""

    def hand_over(*words):
        author, colleague = tmp_path / "author", tmp_path / "colleague"
        (author / "conf/model").mkdir(parents=True)
        (author / "conf/model/narrow.yaml").write_text("defaults: [tiny]\nd_ff: 24\n")
        (author / "mine.py").write_text(IDEA)
        shutil.copytree(text_folder, author / "text")
        monkeypatch.chdir(author)
        lm.sweep(*small, "model.n_layers=1", "train.steps=4", "model=narrow", "data.path=text", *words)
        colleague.mkdir()
        shutil.move("runs/default", colleague / "received")
        shutil.move("text", colleague / "my_text")
        monkeypatch.chdir(colleague)
        shutil.rmtree(author)

    return hand_over


def refusal(*words):
    with pytest.raises(UserError) as error:
        lm.sweep(*words)
    return str(error.value)


def test_a_replay_has_the_same_weights_and_runs_plugins_only_on_request(hand_over, capsys):
    hand_over("plugins=mine.py", "ideas.mine=false,true", "seed=3,5")
    replay = "--config", "received", "data.path=my_text"
    [asking] = shlex.split(refusal(*replay).splitlines()[-1])
    assert asking in refusal("experiment=received/confirm.yaml", "data.path=my_text")
    assert refusal("--config", "received/confirm.yaml").endswith("with: -m experiment=received/confirm.yaml")
    main([*replay, "--cfg", "job"])
    assert not Path("ran").exists()

    main([*replay, asking])
    originals, replayed = runs_in("received"), runs_in("runs/received_replay")
    assert [run.path.name for run in replayed] == [run.path.name for run in originals]
    assert all(map(same_weights, originals, replayed))
    before, after = (json.loads(Path(name, "report.json").read_text()) for name in ("received", "runs/received_replay"))
    assert (after["effects"], after["warnings"]) == (before["effects"], before["warnings"])
    text = Path("received/report.md").read_text().replace("\\", "")
    assert f"lm {lm.__version__}, torch {torch.__version__.partition('+')[0]}" in text
    assert originals[0].manifest().data_fingerprint in text
    assert "will differ" not in capsys.readouterr().err

    sweep = expand(["experiment=received/confirm.yaml", "data.path=my_text", asking])
    assert (sweep.folder, sweep.axes) == (Path("default_confirm"), {"ideas.mine": [False, True]})
    assert {(spec.config.seed, spec.config.model.d_ff) for spec in sweep.specs} == {(6, 24), (7, 24), (8, 24)}

    Path("my_text/0.txt").write_text("Another text.")
    main([*replay, asking, "run.dry=true"])
    assert "the results will differ" in capsys.readouterr().err
    assert "differ in ideas.mine" in refusal(*replay, asking, "ideas.mine=true")


def test_a_replay_keeps_what_a_search_chose_and_its_ladder_and_finds_its_folder_again(hand_over):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optim.lr=tag(log,interval(1e-5,0.1))"
    hand_over("optim.lr=1e-5", *search, "ablation.ladder=[2]")
    for _ in range(2):
        lm.sweep("--config", "received", "data.path=my_text")
    [folder] = Path("runs").glob("received*")
    assert len(runs_in(folder)) == 3
    assert all(map(same_weights, runs_in("received"), runs_in(folder)))
    assert read_sweep_record(folder).rates == read_sweep_record(Path("received")).rates
    assert not (folder / ".trials").exists()
    assert "differ in optim" in refusal("--config", "received", "optim=adamw")


def test_another_persons_runs_send_nothing_away_and_call_nothing_unasked(hand_over):
    hand_over("callbacks=early_stopping")
    [run] = runs_in("received")
    config = run.config() | {"loggers": {"far": {"_target_": "lightning.pytorch.loggers.WandbLogger"}}}
    config["wandb"]["mode"] = "online"
    run.write_config(config)
    replayed = expand([], Path("received")).specs[0].config
    assert (replayed.wandb.mode, replayed.loggers, list(replayed.callbacks)) == ("offline", {}, ["early_stopping"])

    RunFolder(run.path).write_config(config | {"callbacks": {"own": {"_target_": "helpers.Watch"}}})
    assert "helpers.Watch" in refusal("--config", "received")


def test_a_confirmation_sends_nothing_away_though_its_plugin_came_along(hand_over):
    hand_over("plugins=mine.py", "ideas.mine=false,true")
    Path("mine.py").write_text(IDEA)
    for run in runs_in("received"):
        config = run.config() | {"loggers": {"far": {"_target_": "lightning.pytorch.loggers.WandbLogger"}}}
        config["wandb"]["mode"] = "online"
        run.write_config(config)
    config = expand(["experiment=received/confirm.yaml"]).specs[-1].config
    assert (config.wandb.mode, config.loggers, config.plugins) == ("offline", {}, [str(Path("mine.py").resolve())])


def test_a_run_that_does_not_say_where_it_was_made_is_another_persons(hand_over):
    hand_over("plugins=mine.py", "ideas.mine=false,true")
    for file in Path("received").glob("*/manifest.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"folder": None}))
    confirm = Path("received/confirm.yaml")
    confirm.write_text(confirm.read_text().replace("mine.py", str(next(Path("received").rglob("mine.py")))))
    assert "If you have read it and trust it" in refusal(f"experiment={confirm}", "data.path=my_text")
    assert not Path("ran").exists()


@pytest.mark.parametrize("record", sorted(Path(__file__).parents[1].glob("formats/**/sweep.json")), ids=str)
def test_the_sweeps_of_earlier_releases_can_be_replayed(record):
    stored = read_sweep_record(record.parent)
    sweep = expand([], record.parent)
    assert sweep.axes == stored.axes
