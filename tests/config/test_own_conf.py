"""The user's ./conf and --config-dir."""

import shutil
from pathlib import Path

import hydra
import pytest
import yaml
from helpers import config_of

from lm.config import bundled
from lm.config.command import parse
from lm.config.expand import expand
from lm.config.launcher import hydra_config, launcher_kind
from lm.errors import UserError


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [tiny]\nd_model: 64",
        "defaults: [tiny.yaml, _self_]\nmodel: {d_model: 64}",
        "\ufeff# @package _global_\r\ndefaults:\r\n  - /model/tiny\r\nmodel:\r\n  d_model: 64\r\n",
        "# @package model\ndefaults: [_self_, {override /model: tiny}]\nd_model: 64",
    ],
)
def test_a_preset_builds_on_ours(text, write, capsys):
    write("conf/model/narrow.yaml", text)
    [cell] = expand(["model=narrow"]).specs
    assert (cell.config, cell.choices["model"]) == (config_of("model=tiny", "model.d_model=64"), "narrow")
    assert capsys.readouterr().err == ""


def test_a_preset_can_bring_other_groups_options(write):
    defaults = "defaults: [tiny, {arch: gpt2}, {override /optim: adamw}]"
    write("conf/model/mine.yml", f"# @package _global_\n{defaults}\noptim: {{lr: 0.5}}\ntrain: {{epochs: 2}}")
    words = "model=tiny", "model/arch=gpt2", "train.epochs=2"
    assert config_of("model=mine") == config_of(*words, "optim=adamw", "optim.lr=0.5")
    assert expand(["model=mine"]).specs[0].choices["optim"] == "adamw"
    assert config_of("model=mine", "optim=muon") == config_of(*words)
    assert config_of("model=mine", "train.steps=3").train.epochs is None


def test_a_defaults_list_is_merged_in_its_order(write):
    entries = "[_self_, tiny, {optional /local: x}, {/callbacks: [profiler, early_stopping]}, {arch: null}]"
    write("conf/model/mine.yaml", f"defaults: {entries}\nd_model: 64\ndropout: 0.3")
    assert config_of("model=mine") == config_of(
        "model=tiny", "model.dropout=0.3", "callbacks=[profiler,early_stopping]"
    )


def test_any_folder_is_a_group_and_experiments_work(write):
    write("conf/train/long.yaml", "epochs: 4")
    write("conf/train/short.yaml", "steps: 4")
    write("conf/callbacks/mine.yaml", "_target_: a.B\nn: 1")
    write("conf/experiment/base.yaml", "# @package _global_\ndefaults: [{/train: long}, {optional /local: x}]")
    write("conf/experiment/sub/e.yaml", "defaults: [/experiment/base, /model/tiny, {override /callbacks: [mine]}]")
    config = config_of("+experiment=sub/e")
    assert (config.train.epochs, config.model.d_model, config.callbacks) == (
        4,
        128,
        {"mine": {"_target_": "a.B", "n": 1}},
    )
    request = expand(["experiment=shakespeare", "+train=glob(*)"])
    assert request.axes == {"train": ["long", "short"]}
    assert [cell.config.train.steps for cell in request.specs] == [None, 4]


def test_hiding_an_option_gets_a_note(write, capsys):
    write("conf/model/tiny.yaml", "n_layers: 3")
    write("more/model/tiny.yaml", "n_layers: 5")
    assert expand(["model=tiny", "seed=0,1"]).specs[0].config.model.n_layers == 3
    assert capsys.readouterr().err == "Note: model=tiny uses conf/model/tiny.yaml instead of lm's own file.\n"
    assert parse(["-cd", "more", "model=tiny"]).sweep().specs[0].config.model.n_layers == 5


def test_another_projects_conf_changes_nothing(write, capsys):
    expected = config_of("optim=adamw", "experiment=shakespeare")
    write("conf/config.yaml", "defaults: [{model: resnet}]")
    write("conf/model/resnet.yaml", "depth: [")
    write("conf/optim/adamw.yaml", "_target_: torch.optim.AdamW\nlr: 1")
    write("conf/hydra/launcher/basic.yaml", "x: 1")
    write("conf/seed/one.yaml", "x: 1")
    assert config_of("optim=adamw", "experiment=shakespeare", "seed=0") == expected
    said = capsys.readouterr().err
    assert "another project's" in said
    assert "experiment=conf/config.yaml" in said


def test_a_checkout_of_lm_hides_nothing(write, capsys):
    for name in "conf", "experiments":
        shutil.copytree(bundled(name), name)
    assert expand(["experiment=toggles"]).specs[0].config.model.d_model == 128
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n_layer: 3", r"in conf/model/tiny.yaml. Did you mean model.n_layers"),
        ("n_layers: many", "in conf/model/tiny.yaml is not valid"),
        ("n_layers: [", "tiny.yaml is not valid YAML"),
        ("- 3", "tiny.yaml holds no settings"),
        ("defaults: [tiny]", "another name"),
        ("defaults: [nope]", "model/nope"),
        ("defaults: [{arch@model: gpt2}]", "arch@model/gpt2"),
        ("defaults: micro", "must be a list"),
    ],
)
def test_a_bad_option_is_refused_by_its_file(text, expected, write):
    write("conf/model/tiny.yaml", text)
    with pytest.raises(UserError, match=expected):
        expand(["model=tiny"])


def test_each_command_sees_the_files_as_they_are(write, monkeypatch):
    for layers in 3, 4:
        write("conf/model/mine.yaml", f"n_layers: {layers}")
        assert config_of("model=mine").model.n_layers == layers
    monkeypatch.chdir("conf")
    with pytest.raises(UserError, match="model=mine"):
        config_of("model=mine")


def test_the_callers_own_hydra_is_left_alone(write):
    write("theirs/app.yaml", "answer: 42")
    with hydra.initialize_config_dir(str(Path("theirs").absolute()), version_base="1.3"):
        assert config_of("model=micro_ple").model.ple
        assert hydra.compose("app").answer == 42


@pytest.mark.parametrize(("file", "word"), [("conf/train/a.YAML", "train=a"), ("experiments/a.yaml", "experiment=a")])
def test_an_empty_file_is_pointed_out(file, word, write, capsys):
    write(file, "---\n")
    assert config_of(word).train == config_of().train
    assert capsys.readouterr().err == f"Warning: {file} sets nothing.\n"


def launcher_of(*words):
    return hydra_config(parse(["-m", *words]).sweep().launcher_overrides)


@pytest.mark.parametrize(("folder", "flags"), [("conf", []), ("実験, (1)", ["-cd", "実験, (1)"])])
def test_a_launcher_of_ones_own_counts_as_the_one_that_it_builds_on(write, folder, flags):
    write(f"{folder}/hydra/launcher/cluster.yaml", "defaults: [submitit_slurm]\npartition: long")
    write("e.yaml", "defaults: [{override /hydra/launcher: cluster}]")
    for word in "hydra/launcher=cluster", "experiment=e.yaml":
        found = launcher_of(*flags, word, "hydra.launcher.nodes=2")
        assert (launcher_kind(found), found.launcher.partition, found.launcher.nodes) == ("submitit_slurm", "long", 2)


@pytest.mark.parametrize("text", ["n_jobs: 2", "n_jobs: [", "defaults: [joblib]\nn_job: 2", "defaults: [nope]"])
def test_a_bad_launcher_is_refused(write, text):
    write("conf/hydra/launcher/mine.yaml", text)
    with pytest.raises(UserError, match="hydra/launcher"):
        launcher_kind(launcher_of("hydra/launcher=mine"))


def test_a_launchers_mappings_and_text_arrive_as_they_were_written(write):
    settings = {"additional_parameters": {"mail-type": "END,FAIL", "nice": 5}, "setup": ['echo "ログ" \\ $HOME', "a\\"]}
    write("e.yaml", yaml.safe_dump({"hydra": {"launcher": settings}}))
    slurm = "hydra/launcher=submitit_slurm"
    found = launcher_of(slurm, "experiment=e.yaml").launcher
    assert {name: found[name] for name in settings} == settings
    for word in "hydra.launcher.additional_parameters.nice=5", "hydra.launcher.additional_parameters={nice:5}":
        assert launcher_of(slurm, word).launcher.additional_parameters == {"nice": 5}
    with pytest.raises(UserError, match="partitoin"):
        launcher_of(slurm, "hydra.launcher.partitoin=long")
