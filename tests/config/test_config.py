from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import pytest
import torch
import yaml
from helpers import config_of
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from lm.config.expand import expand
from lm.config.groups import Conf
from lm.config.request import experiment_files
from lm.config.settings import literal, typed
from lm.data.corpus import prepare
from lm.errors import UserError
from lm.model.init import parameter_count, weightless_model
from lm.privacy import with_credentials
from lm.schema import Config
from lm.storage.folder import GROUPS
from lm.train import main


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experiments").mkdir()
    return lambda text: (tmp_path / "experiments/mine.yaml").write_text(text, encoding="utf-8")


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(arguments))
    message = capsys.readouterr().err
    assert exit.value.code == 1
    assert message.count("Error: ") == 1
    assert not Path("runs").exists()
    return message


def test_the_default_groups_add_nothing_to_the_schema():
    assert config_of() == Config()


@pytest.mark.parametrize("choice", [f"{group}={option}" for group in GROUPS for option in Conf().options(group)])
def test_every_option_composes(choice, request):
    group, option = choice.split("=")
    needs = (
        [f"train.init_from={request.getfixturevalue('trained_run').path}", "data=sotu"] if option == "finetune" else []
    )
    assert expand([choice, *needs]).specs[0].choices[group] == option


@pytest.mark.parametrize("name", experiment_files(Conf()))
def test_every_experiment_composes_and_opens_with_its_question_and_cost(name, text_folder, capsys):
    assert {cell.config.run.name for cell in expand([f"experiment={name}", f"data.path={text_folder}"]).specs} == {name}
    assert capsys.readouterr().err == ""
    text = experiment_files(Conf())[name].read_text()
    assert text.startswith("# Question: ")
    assert "\n# Cost: " in text


def test_micro_ple_is_micro_with_ple():
    assert config_of("model=micro_ple") == config_of("model=micro", "model.ple=true")


def test_arch_beats_the_preset():
    assert config_of("model/arch=gpt2", "model=micro_ple").model.arch == "gpt2"
    assert config_of("model=gpt_small", "model/arch=llama").model.explicit().bias is False


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("model.plee=true", "Did you mean model.ple?"),
        ("+model.plee=true", "Did you mean model.ple?"),
        ("++nothing=1", "no key 'nothing'"),
        ("lr=0.1", "optim.lr"),
        ("tokenizer=char", "tokenizer.type"),
        ("model=mikro", "micro_ple"),
        ("model=null", "micro_ple"),
        ("model.ple=maybe", "true or false"),
        ("model.n_layers=2.5", "whole number"),
        ("model.n_layers=null", "model.n_layers"),
        ("model.dropout=1", "model.dropout"),
        ("model.dropout=nan", "model.dropout"),
        ("model.n_heads=3", "model.d_model=256"),
        ("model.d_ff=${nope}", "model.d_ff"),
        ("optim.lr=0", "optim.lr"),
        ("optim.betas=0.9", "optim.betas"),
        ("optim.betas=[0.9]", "optim.betas"),
        ("optim.betas=[0.9", "optim.betas"),
        ("optim.betas=[[1],[2]]", "optim.betas"),
        ("hardware.compile=sometimes", "hardware.compile"),
        ("hardware.devices=3", "train.batch_size"),
        ("hardware.nodes=2", "torchrun"),
        ("train.steps=5 train.epochs=1", "exactly one"),
        ("wandb.mode=on", "offline, online, disabled"),
        ("run.name=../up", "run.name"),
        ("run.resume=nowhere", "nowhere"),
        ("data.path=nowhere.txt", "nowhere.txt"),
        ("-m experiment=ple data.path=nowhere.txt", "nowhere.txt"),
        ("experiment=nope", "toggles"),
        ("micro", "key=value"),
        ("optim.name=adamw", "optim=NAME"),
        ("data.path=~nobody-here.txt", "~nobody-here.txt"),
        ("+hydra.sweeper.params.seed=0,1", "Add -m"),
        ("seed=0,1", "Add -m"),
        ("experiment=toggles", "Add -m"),
        ("-m model.dropout=0,2", "model.dropout=2"),
        ("-m seed=range(1000000000)", "10,000 jobs"),
        ("-m run.name=a,b", "cannot be swept"),
        ("-m seed=0,1 hydra/launcher=nope", "joblib"),
        ("-m seed=0,1 hydra/launcher=submitit_slurm", "hardware=auto"),
        pytest.param("hardware=gpu", "hardware=gpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="GPU")),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, expected, experiment, capsys):
    assert expected in refusal(capsys, *arguments.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model: {plee: true}", "model.plee"),
        ("model: [", "mine.yaml"),
        ("- a list", "mine.yaml"),
        ("defaults: [{model: tiny}]\nmodel:\n  dropout:\u00a00", "plain spaces"),
        ("defaults: [mine]", "includes itself"),
        ("ablation: {arms: {a: [model.plee=1]}}", "model.plee"),
        ("ablation: {tunde: [optim.lr]}", "ablation.tuned"),
    ],
)
def test_a_bad_experiment_is_refused(text, expected, experiment, capsys):
    experiment(text)
    assert expected in refusal(capsys, "-m", "experiment=mine")


@pytest.mark.parametrize(
    "name", ["データ/ログ.txt", "café.txt", "notes (1).txt", "it's.txt", "a=b.txt", "${seed}.txt", "2024", "*.md"]
)
def test_paths_work_as_typed_also_in_lists_and_sweeps(name):
    path, other = str(Path(name).absolute()), str(Path("b.txt").absolute())
    assert config_of(f"data.path={name}").data.path == path
    assert config_of(f"data.path=[{name},b.txt]").data.path == [path, other]
    assert expand([f"data.path={name},b.txt"]).axes == {"data.path": [path, other]}


def test_more_text_as_typed(experiment):
    Path("a,b.txt").touch()
    assert config_of("data.path=a,b.txt").data.path == str(Path("a,b.txt").absolute())
    assert config_of("data.path='c,d.txt'").data.path == str(Path("c,d.txt").absolute())
    assert config_of("data.path=~/chat.jsonl").data.path == str(Path.home() / "chat.jsonl")
    url = "https://example.org/a.txt?ref=1,2"
    assert with_credentials(config_of(f"data.path={url}").data.path) == url
    symbols = config_of("tokenizer.symbols=[<url>, [NAME], '<a,b>', ${x}]").tokenizer.symbols
    assert symbols == ["<url>", "[NAME]", "<a,b>", "${x}"]
    assert config_of("run.name=実験 (1)", "train.tokens=2e6").run.name == "実験 (1)"


def test_a_name_or_a_path_can_call_a_resolver_or_name_a_key(experiment, monkeypatch):
    monkeypatch.setenv("TEXTS", "/texts")
    year = str(datetime.now().astimezone().year)
    assert config_of("run.name=${now:%Y}").run.name == year
    assert config_of("wandb.project=${model.arch}-${seed}").wandb.project == "llama-0"
    assert config_of("data.path=[${oc.env:TEXTS}/a,${oc.env:UNSET,/b}]").data.path == ["/texts/a", "/b"]
    assert len({spec.config.run.name for spec in expand(["run.name=${now:%f}", "seed=0,1"]).specs}) == 1
    experiment("run:\n  root: out/${now:%Y}")
    assert config_of("experiment=mine").run.root == f"out/{year}"
    with pytest.raises(UserError, match=r"run\.name has no usable value"):
        config_of("run.name=${oc.env:UNSET}")

    assert config_of(r"run.name=\${now:%Y}").run.name == "${now:%Y}"
    assert config_of("data.template=${now} ${seed}").data.template == "${now} ${seed}"
    Path("${now:%Y}.txt").touch()
    assert config_of("data.path=${now:%Y}.txt").data.path.endswith("/${now:%Y}.txt")


@given(st.text("\\${}a:'", max_size=8))
def test_text_is_never_interpolated(text):
    assert OmegaConf.create({"key": literal(text)}).key == typed(literal(text)) == text


def test_the_command_line_beats_the_experiment(experiment):
    experiment("model: {n_layers: 1, d_ff: 96, dropout: 0.3}\noptim: {lr: 0.5}\ntrain: {steps: 7}")
    assert config_of("experiment=mine").model.n_layers == 1
    config = config_of("experiment=mine", "model=micro", "optim=adamw", "train.epochs=2")
    assert (config.model.n_layers, config.model.d_ff, config.optim.lr, config.train.steps) == (6, None, 0.002, None)
    assert config.model.dropout == 0.3


def test_the_command_line_replaces_an_axis():
    request = expand(["experiment=toggles", "model.ple=true", "model.dropout=0.2,0", "seed=7", "model=micro"])
    assert request.axes == {"model.qk_norm": [False, True], "model.dropout": [0.2, 0]}
    assert {(cell.config.model.ple, cell.config.seed) for cell in request.specs} == {(True, 7)}
    assert list(expand(["experiment=dropout_epochs", "train.steps=3"]).axes) == ["model.dropout"]


@pytest.mark.parametrize(("preset", "width"), [("tiny", 128), ("micro", 256)])
def test_the_control_arm_has_the_parameters_of_ple_at_any_size(preset, width, text_folder):
    cells = expand(["experiment=ple", f"model={preset}", "seed=0", f"data.path={text_folder}"]).specs
    configs = {cell.arm["arm"]: cell.config for cell in cells}
    vocabulary = prepare(configs["off"].data, configs["off"].tokenizer).tokenizer.vocab_size
    counts = {arm: parameter_count(weightless_model(config.model, vocabulary)) for arm, config in configs.items()}
    assert vocabulary < configs["off"].tokenizer.vocab_size / 2
    assert {config.model.d_model for config in configs.values()} == {width}
    assert counts["wide_ff"] == pytest.approx(counts["both"], rel=1e-3)
    assert counts["off"] < counts["projection"] < counts["table"] < counts["both"]


def test_arms_keep_their_names_and_may_have_their_own_grids(experiment):
    experiment("\ufeffablation:\r\n  arms:\r\n    off:\r\n    on: {optim: adamw, optim.lr: '1e-3,2e-3'}\r\n")
    request = expand(["experiment=mine", "ablation.arms.deep=[model.n_layers=9,model.ple=true]"])
    assert [(cell.arm["arm"], cell.config.optim.lr) for cell in request.specs] == [
        *[("off", 0.03), ("on", 1e-3), ("on", 2e-3), ("deep", 0.03)]
    ]
    assert request.specs[-1].config.model.n_layers == 9


def test_an_experiment_can_build_on_another_and_choose_a_launcher(experiment):
    experiment("defaults: [toggles, {override /hydra/launcher: joblib}, _self_]\nhydra: {launcher: {n_jobs: 2}}")
    request = expand(["experiment=mine"])
    assert (len(request.specs), request.folder) == (24, Path("runs/mine"))
    assert sorted(request.launcher_overrides) == ["hydra.launcher.n_jobs=2", "hydra/launcher=joblib"]


def test_an_experiment_replaces_only_what_it_sets_of_those_it_builds_on(experiment):
    experiment("defaults: [toggles, other]\nmodel: {dropout: 0.2}\ntrain: {epochs: 2}")
    Path("experiments/other.yaml").write_text("model: {doc_mask: true}")
    request = expand([f"experiment={Path('experiments').rename('elsewhere')}/mine.yaml"])
    config = request.specs[0].config
    assert list(request.axes) == ["model.ple", "model.qk_norm"]
    assert (config.model.dropout, config.model.doc_mask) == (0.2, True)
    assert (config.train.steps, config.train.epochs) == (None, 2)


def test_overriding_what_makes_an_arm_is_pointed_out(capsys):
    expand(["experiment=ple", "model.d_ff=512", "seed=0"])
    assert "arms wide_ff" in capsys.readouterr().err


def test_hydra_sweep_functions_work():
    request = expand(["seed=range(2)", "model=glob(micro*)", "optim.betas=[0.9,0.95],[0.8,0.9]"])
    assert request.axes == {"model": ["micro", "micro_ple"], "optim.betas": [[0.9, 0.95], [0.8, 0.9]]}
    assert [cell.config.seed for cell in request.specs] == [0] * 4 + [1] * 4


def test_cfg_prints_the_config_and_help_teaches(capsys):
    main(["--cfg", "job", "model=tiny"])
    assert yaml.safe_load(capsys.readouterr().out) == asdict(config_of("model=tiny"))
    main(["--help"])
    assert "python -m lm.train -m experiment=toggles" in capsys.readouterr().out


def test_a_memory_that_is_shorter_than_the_context_gets_a_warning(capsys):
    expand(["model.context=64", "model.memory=32"])
    assert "model.memory does nothing, since it is shorter than model.context" in capsys.readouterr().err
