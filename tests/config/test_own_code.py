"""Plug-ins, ideas and optimizers."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import yaml
from helpers import config_of

from lm.config.command import parse
from lm.config.expand import expand
from lm.errors import UserError
from lm.model.config import ModelConfig
from lm.plugins import decorators
from lm.train import main

PLUGIN = """
import lm

@lm.idea
def gate(model, start: float = 0.0, where: str = "all"):
    return start, where

@lm.idea
def bare(model): ...

@lm.optimizer
def lion(model, lr=3e-4, beta: float = 0.9, weight_decay: float = 0.0):
    return lr, beta, weight_decay

@lm.optimizer
def plain(model, lr): ...
"""
MINE = "plugins=mine.py"


@pytest.fixture(autouse=True)
def plugin(write):
    return write("mine.py", PLUGIN).resolve()


def places(request):
    return [tuple(cell.arm.values()) for cell in request.specs]


def test_plugins_are_files_modules_or_lists(write, plugin):
    other = write("ログ (1)/b.py", "").resolve()
    write("kit.py", "")
    assert config_of(MINE).plugins == [str(plugin)]
    assert config_of("plugins=[mine.py,ログ (1)/b.py,kit]").plugins == [str(plugin), str(other), "kit"]
    assert config_of("plugins=[]").plugins == config_of("plugins=null").plugins == []


def test_an_experiments_plugin_is_in_the_working_folder_or_else_beside_it(write, plugin):
    write("far/e.yaml", "plugins: [mine.py, near.py]")
    write("far/mine.py", "")
    near = write("far/near.py", "").resolve()
    assert config_of("experiment=far/e.yaml").plugins == [str(plugin), str(near)]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("plugins=mine.py,b.py", r"\[mine.py,b.py\]"),
        ("plugins=absent.py", "absent.py"),
        ("ideas.gate=true", "plugins=FILE"),
        (f"{MINE} ideas.gat=false", "Did you mean gate"),
        (f"{MINE} ideas.gate=3", "true or false"),
        (f"{MINE} ideas=gate", "ideas.NAME=true"),
        (f"{MINE} ideas.gate.strat=1", "ideas.gate.start"),
        (f"{MINE} ideas.gate.start=high", "a number"),
        (f"{MINE} optim=lyon", "adamw, finetune, lion, muon, plain"),
        (f"{MINE} optim=lion optim.bta=1", "optim.beta"),
        (f"{MINE} optim=lion optim.momentum=0.75", "would ignore optim.momentum"),
        (f"{MINE} optim=lion experiment=shakespeare", "'~optim.momentum'"),
        (f"{MINE} optim.beta=0.5", "no key 'optim.beta' for muon"),
        ("optim.lrr=0.5", "Did you mean optim.lr"),
    ],
)
def test_mistakes_are_refused_with_the_cure(words, expected):
    with pytest.raises(UserError, match=expected):
        expand(words.split())


def test_an_option_turns_its_idea_on_and_all_are_typed():
    ideas = config_of(MINE, "ideas.gate.start=1", "ideas.bare=true").ideas
    assert repr(ideas) == repr({"bare": {}, "gate": {"start": 1.0, "where": "all"}})
    assert config_of(MINE, "ideas.gate.where=~/ログ").ideas["gate"]["where"] == "~/ログ"
    assert config_of(MINE, "ideas.gate.start=${model.dropout}").ideas["gate"]["start"] == 0.1


@pytest.mark.parametrize("text", ["ideas: {bare: {}}", "ideas.bare: true", "ideas: {bare: true}"])
def test_every_way_to_write_an_idea_in_a_file(text, write):
    write("e.yaml", text)
    write("arms.yaml", f"ablation:\n  arms:\n    a:\n    b:\n      {text}")
    assert config_of(MINE, "experiment=e.yaml").ideas == {"bare": {}}
    assert [cell.config.ideas for cell in expand([MINE, "experiment=arms.yaml"]).specs] == [{}, {"bare": {}}]


def test_a_later_layer_switches_an_idea(write):
    write("on.yaml", "ideas: {gate: {start: 2}}")
    write("off.yaml", "ideas: {gate: false}")
    assert config_of(MINE, "experiment=on.yaml", "ideas.gate=false").ideas == {}
    assert config_of(MINE, "experiment=on.yaml", "~ideas.gate").ideas == {}
    assert config_of(MINE, "experiment=on.yaml", "~ideas.gate.start").ideas["gate"]["start"] == 0
    assert config_of(MINE, "experiment=off.yaml", "ideas.gate.start=3").ideas["gate"]["start"] == 3


def test_an_option_leaves_an_experiments_axis_over_its_idea(write):
    write("e.yaml", "hydra: {sweeper: {params: {ideas.gate: 'false,true'}}}")
    cells = expand([MINE, "experiment=e.yaml", "ideas.gate.start=3"]).specs
    assert [cell.config.ideas for cell in cells] == [{}, {"gate": {"start": 3, "where": "all"}}]


def test_an_idea_that_is_off_sits_once_at_the_first_level():
    request = expand([MINE, "ideas.gate=false,true", "ideas.gate.start=2,1"])
    assert repr(request.axes) == repr({"ideas.gate": [False, True], "ideas.gate.start": [2.0, 1.0]})
    assert places(request) == [(False, 2), (True, 2), (True, 1)]


def test_an_option_of_an_idea_that_is_always_off_is_pointed_out(capsys):
    request = expand([MINE, "ideas.gate=false", "ideas.gate.start=0,1"])
    assert (len(request.specs), request.axes) == (1, {})
    assert capsys.readouterr().err.count("ideas.gate is off in every job") == 1


def test_an_optimizer_gets_its_options_and_its_rate(capsys):
    optim = config_of(MINE, "optim=lion", "optim.beta=0.5", "optim.weight_decay=1").optim
    assert optim == replace(config_of().optim, name="lion", lr=3e-4, options={"beta": 0.5, "weight_decay": 1.0})
    assert config_of(MINE, "optim=lion", "optim.lr=0.03").optim.lr == 0.03
    assert capsys.readouterr().err == ""
    assert config_of(MINE, "optim=plain").optim.lr == 0.002
    assert "0.002" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["optim.beta", "optim.options.beta", "optim.weight_decay"])
def test_an_optimizers_axis_has_one_name(key):
    request = expand([MINE, "optim=lion", f"{key}=0,1", f"ablation.tuned=[{key}]", f"ablation.by={key}"])
    name = f"optim.options.{key.split('.')[-1]}"
    assert (request.axes, request.tuned, request.question.by) == ({name: [0, 1]}, [name], name)


def test_one_key_can_be_swept_over_two_optimizers():
    request = expand([MINE, "optim=muon,lion", "optim.weight_decay=0,0.5"])
    assert places(request) == [("muon", 0), ("muon", 0.5), ("lion", 0), ("lion", 0.5)]
    assert request.specs[-1].config.optim.options["weight_decay"] == 0.5


def test_a_users_optimizer_hides_a_built_in_one(write):
    write("own.py", "import lm\n@lm.optimizer\ndef adamw(model, lr=0.5, eps=0.1): ...")
    optim = config_of("plugins=own.py", "optim=adamw").optim
    assert (optim.name, optim.lr, optim.options) == ("adamw", 0.5, {"eps": 0.1})


def muon(model, lr=0.25, nesterov=True): ...


def test_what_the_running_script_declares_needs_no_plugin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decorators, "_registers", [{}])
        decorators.optimizer(muon)
        optim = config_of().optim
    assert (optim.lr, optim.options) == (0.25, {"nesterov": True})


def test_a_stored_config_repeats_and_resumes_and_takes_changes(stored):
    words = MINE, "optim=lion", "optim.weight_decay=0.3", "ideas.bare=true", "ideas.gate.where='\\${x}'"
    file, config = stored(*words), config_of(*words)
    assert expand([], file).specs[0].config == config
    assert replace(config_of("run.resume=run"), run=config.run) == config
    assert expand(["optim.weight_decay=0.1"], file).specs[0].config.optim.options["weight_decay"] == 0.1
    assert expand(["optim=adamw"], file).specs[0].config.optim == config_of("optim=adamw").optim
    assert expand(["optim=plain"], file).specs[0].config.optim.options == {}


def test_a_key_edited_in_a_stored_config_is_not_ignored(stored):
    file = stored(MINE, "optim=lion")
    file.write_text(file.read_text().replace("weight_decay: 0.1", "weight_decay: 0.2"))
    with pytest.raises(UserError, match=r"Set optim\.options\.weight_decay"):
        expand([], file)


def test_arms_that_spell_out_their_differences_from_a_complete_config(write):
    lion = {"optim.name": "lion", "optim.lr": 0.1, "optim.betas": [0.75, 0.95], "optim.options.beta": 0.5}
    content = asdict(config_of(MINE, "optim=adamw")) | {"ablation": {"arms": {"a": {}, "b": lion}}}
    write("confirm.yaml", yaml.safe_dump(content))
    optim = expand(["experiment=confirm.yaml"]).specs[1].config.optim
    assert optim == config_of(MINE, "optim=lion", "optim.lr=0.1", "optim.beta=0.5").optim


@pytest.mark.parametrize(
    "way", ["--config run/config.yaml", "run.resume=run", "run.extend=run", "experiment=run/config.yaml"]
)
def test_a_stored_plugin_runs_only_in_order_to_train(way, stored, plugin, capsys):
    stored(MINE, "optim=lion", "ideas.gate.start=1")
    plugin.write_text(f"{PLUGIN}\nopen('ran', 'w').close()  # {way}")
    main([*way.split(), "--cfg", "job"])
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["plugins"], shown["ideas"]["gate"]["start"], shown["optim"]["name"]) == ([str(plugin)], 1, "lion")
    main([*way.split(), "--info", "ideas.gate.start=2"])
    assert parse(way.split()).preview().specs[0].config.plugins == []
    assert not Path("ran").exists()
    assert parse([*way.split(), MINE]).preview().specs[0].config.plugins == [str(plugin)]
    assert parse(way.split()).sweep().specs[0].config.plugins == [str(plugin)]
    assert Path("ran").exists()


def test_a_starting_model_passes_on_its_ideas_and_no_plugin(write, stored):
    settings = {"format_version": 1, "model": asdict(ModelConfig(n_layers=3)), "vocab_size": 300, "provenance": {}}
    ideas = {
        "gate": {"options": {"start": 2.0, "where": "${x}"}, "plugin": "mine.py", "fingerprint": "0", "built_in": False}
    }
    settings |= {"ideas_seed": 0, "cacheable": True}
    write("m/config.json", json.dumps(settings | {"tokenizer": "sentencepiece", "ideas": ideas}))
    config = config_of(MINE, "train.init_from=m", "data=sotu", "ideas.bare=true")
    assert (config.model.n_layers, config.ideas) == (3, {"bare": {}, "gate": {"start": 2, "where": "${x}"}})
    with pytest.raises(UserError, match="plugins=FILE"):
        config_of("train.init_from=m", "data=sotu")
    assert expand([], stored(MINE, "train.init_from=m", "data=sotu", "ideas.gate=false")).specs[0].config.ideas == {}


def test_an_option_that_turns_an_idea_on_in_the_baseline_too_is_pointed_out(write, capsys):
    write("e.yaml", "ideas.gate.start: 1\nablation: {arms: {base: , gated: {ideas.gate: true}}}")
    expand([MINE, "experiment=e.yaml"])
    assert "Give those arms ideas.gate=false" in capsys.readouterr().err
    cells = expand([MINE, "experiment=e.yaml", "ablation.arms.base=[ideas.gate=false]"]).specs
    assert ([list(cell.config.ideas) for cell in cells], capsys.readouterr().err) == ([[], ["gate"]], "")
