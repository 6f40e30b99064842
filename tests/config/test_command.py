"""Flags, the question of a sweep, stored runs, and Hydra's own settings."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import config_of

from lm import __version__
from lm.config.command import parse
from lm.config.expand import expand
from lm.errors import UserError
from lm.schema import BUDGETS
from lm.storage.sweep_record import Question
from lm.train import main


def request_of(line):
    return parse(shlex.split(line)).sweep()


def shown(capsys, line):
    main(shlex.split(line))
    return capsys.readouterr().out


def test_a_command_knows_its_text():
    command = parse(["model=tiny", "-m", "run.name=a b"])
    assert (command.multirun, command.text) == (True, "python -m lm.train model=tiny -m 'run.name=a b'")
    assert command.sweep().folder == Path("runs/a b")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--nope", "--nope"),
        ("--cfg", "--cfg"),
        ("--cfg job", "only prints"),
        ("--help", "only prints"),
        ("--resolve", "--cfg job"),
        ("--info nope", "searchpath"),
        ("-cn mine", "--config-name use experiment=FILE"),
        ("--config-path there", "--config-path use --config-dir"),
        ("-cd nowhere", "nowhere is not a folder"),
        ("seed=auto", "Add -m"),
        ("-m seed=auto,1", "seed=auto alone"),
        ("optim.lr=auto,0.01", "optim.lr=auto alone"),
        ("-m experiment=arch optim.lr=auto", r"ablation.tuned=\[\]"),
        ("-m ablation.arms.a=[optim.lr=auto] \"ablation.arms.b=['optim.lr=1,2']\"", "auto in one arm"),
        ("-m ablation.arms.a=[seed=auto]", "outside the arms"),
        ("-m ablation.arms.a=[ablation.margin=1]", "outside the arms"),
        ("-m ablation.ladder=1,2", r"ablation.ladder=\[1,2\]"),
        ("-m ablation.ladder=[0,1]", "above 0"),
        ("-m ablation.metric=last", "final, best"),
        ("-m ablation.margin=-1", "0 or more"),
        ("-m model.ple=false,true seed=0,1 ablation.by=seed", "Choose one of model.ple"),
        ("run.resume=a run.extend=b", "one of them"),
        ("run.resume=", "names no path"),
        ("train.init_from=", "names no path"),
        ("run.extend=nowhere", "nowhere"),
        ("~model.plee", "Did you mean model.ple"),
        ("~seed=1", "~seed alone"),
        ("-m experiment=optimizers ~ablation.arms.sgd", "adamw, muon"),
    ],
)
def test_mistakes_raise_user_errors(line, expected, write):
    with pytest.raises(UserError, match=expected):
        request_of(line)


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_budget_replaces_the_others(budget, stored):
    train = expand([f"train.{budget}=2e3"], stored("train.minutes=5")).specs[0].config.train
    assert {name: getattr(train, name) for name in BUDGETS if getattr(train, name)} == {budget: 2000}


def test_the_question_comes_from_an_experiment_or_the_command_line(write, capsys):
    write("e.yaml", "seed: auto\nablation: {ladder: [2, 0.5, 1], by: model.ple, metric: best, margin: 0}")
    request = request_of("-m experiment=e.yaml model.ple=false,true")
    assert request.question == Question("model.ple", "best", 0, [0.5, 1, 2], auto_seeds=True)
    assert [cell.config.seed for cell in request.specs] == [0, 0]
    request = request_of("experiment=e.yaml seed=3 ~ablation.by ablation.ladder=[] ablation.metric=final")
    assert (request.question, request.specs[0].config.seed) == (Question(margin=0), 3)
    assert "ablation.margin will do nothing" in capsys.readouterr().err


def test_an_automatic_rate_starts_where_the_rate_would_have_been():
    request = request_of("-m optim=muon,adamw optim.lr=auto")
    assert [(cell.auto_rate, cell.config.optim.lr) for cell in request.specs] == [(True, 0.03), (True, 0.002)]
    request = request_of("-m experiment=shakespeare ablation.arms.a=[] ablation.arms.b=[optim.lr=auto]")
    assert [(cell.auto_rate, cell.config.optim.lr) for cell in request.specs] == [(False, 0.01), (True, 0.01)]
    request = request_of("-m experiment=qk_norm_lr optim.lr=auto ablation.tuned=[] seed=0")
    assert [cell.config.optim.lr for cell in request.specs] == [0.03, 0.03]


def test_a_run_is_extended_from_its_stored_config(stored, write):
    run = {"root": "runs", "name": "n", "resume": "/gone", "extend": "/earlier", "dry": True}
    stored("model=tiny", "train.steps=5", run=run)
    write("e.yaml", "run: {extend: run}\ntrain: {steps: 9}")
    for line in "run.extend=run train.steps=9", "experiment=e.yaml":
        request = request_of(line)
        config = request.specs[0].config
        assert (config.model.d_model, config.train.steps, request.afresh) == (128, 9, False)
        assert (config.run.extend, config.run.resume, config.run.dry) == (str(Path("run").absolute()), None, False)
    again = request_of("--config run/config.yaml")
    assert (again.specs[0].config.run.extend, again.specs[0].config.run.resume, again.afresh) == (
        "/earlier",
        None,
        True,
    )


def test_a_tilde_removes_a_value_an_axis_or_an_arm(capsys):
    config = config_of(
        "experiment=ple_repeated", "~ablation.arms", "~seed", "~model.dropout", "~train.epochs", "~model"
    )
    assert (config.model, config.train.steps, config.seed) == (config_of().model, 560, 0)
    request = expand(["experiment=optimizers", "~ablation.arms.adamw", "~hydra.sweeper.params.seed"])
    assert (request.axes["arm"], len(request.specs)) == (["muon"], 3)
    assert capsys.readouterr().err == ""
    assert config_of("model=tiny", "~model.n_layers").model.n_layers == 2
    assert "~model.n_layers does nothing" in capsys.readouterr().err


def test_a_removed_value_goes_back_to_the_options(write):
    write("e.yaml", "defaults: [{optim: adamw}, {model: tiny}]\noptim: {lr: 0.5}\nmodel: {n_layers: 1}")
    config = config_of("experiment=e.yaml", "~optim.lr", "~model.n_layers")
    assert (config.optim.lr, config.model.n_layers) == (0.002, 2)


def test_removing_a_stored_budget_restores_the_default(stored):
    assert expand(["~train.epochs"], stored("train.epochs=2")).specs[0].config.train.steps == 560


@pytest.mark.parametrize("flag", ["", "-m"])
@pytest.mark.parametrize(
    ("word", "cure"),
    [
        ("hydra.run.dir=out", "run.root"),
        ("hydra.sweep.dir=out/${now:%H}", "run.root"),
        ("hydra.mode=MULTIRUN", "-m"),
        ("+hydra.job.env_set.A=1", "shell"),
        ("hydra.job.name=x", "run.name"),
        ("hydra/job_logging=disabled", "train.log"),
    ],
)
def test_other_hydra_settings_get_a_warning(flag, word, cure, capsys):
    assert request_of(f"{flag} {word}").launcher_overrides == []
    assert cure in capsys.readouterr().err


def test_an_experiments_hydra_settings_get_the_same_warning(write, capsys):
    write("e.yaml", "hydra: {sweep: {dir: x}, sweeper: {params: {seed: '0,1'}}, launcher: {n_jobs: 2}}")
    request = request_of("-m experiment=e.yaml hydra/launcher=joblib")
    assert request.launcher_overrides == ["hydra.launcher.n_jobs=2", "hydra/launcher=joblib"]
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == ["hydra.sweep.dir"]


def test_flags_that_print(capsys, write):
    assert shown(capsys, "--version") == f"lm {__version__}\n"
    assert "hydra.launcher.KEY" in shown(capsys, "--hydra-help")
    assert shown(capsys, "model=tiny model.d_ff=${model.d_model} -c job --resolve -p model.d_ff") == "128\n"
    both = yaml.safe_load(shown(capsys, "--cfg all seed=4,5 hydra/launcher=joblib hydra.launcher.n_jobs=2"))
    assert (both["hydra"]["launcher"]["n_jobs"], both["hydra"]["sweeper"]["params"], both["seed"]) == (
        2,
        {"seed": [4, 5]},
        4,
    )
    assert list(yaml.safe_load(shown(capsys, "--cfg hydra"))) == ["hydra"]
    info = shown(capsys, "--info model=tiny train.steps=3")
    assert "model=tiny: model.arch" in info
    assert "the command line: train.steps" in info
    assert not Path("runs").exists()


def test_a_printed_config_can_be_trained_from(capsys, write):
    write("printed.yaml", shown(capsys, "--cfg job model=tiny optim.lr=auto seed=auto"))
    request = request_of("-m --config printed.yaml")
    assert (request.specs[0].auto_rate, request.question.auto_seeds) == (True, True)


@pytest.mark.integration
def test_reading_a_command_imports_no_torch():
    script = "import sys, lm.train; lm.train.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    words = "experiment=toggles", "optim=adamw", "callbacks=early_stopping", "--cfg", "all"
    subprocess.run([sys.executable, "-c", script, *words], check=True, capture_output=True)
