"""Ideas, optimizers' options and callbacks as factors, and confirm.yaml as the launcher reads it."""

import json
import shlex

import pytest

from lm.config.expand import expand
from lm.keys import flatten
from lm.reporting import analyse
from lm.reporting.outputs.confirm import write_confirmation
from lm.reporting.pages.headline import price
from lm.reporting.pages.page import report_document
from lm.storage.sweep_record import Search

GATE = {"ideas.gate": [False, True]}
STARTS = GATE | {"ideas.gate.start": [0, 1]}
CELLS = [(False, 0), (True, 0), (True, 1)]
STOPPING = {"callbacks.stop._target_": "lightning.pytorch.callbacks.EarlyStopping", "callbacks.stop.patience": 2}


def gate(at, seed):
    return 2 - at["ideas.gate"] * (0.05 - 0.02 * at.get("ideas.gate.start", 0))


def with_plugin(at):
    on = {"keys": {"plugins": ["/my ideas/gate.py"], "ideas.gate.width": 3}, "result": {"parameters": 950_914}}
    return on if at["ideas.gate"] else {}


def differences(effects):
    return {effect.name: effect.estimate.difference for effect in effects}


def confirmation(folder, **options):
    write_confirmation(analyse(folder, **options), folder)
    return expand([f"experiment={folder / 'confirm.yaml'}"], training=False)


@pytest.mark.parametrize("record", [True, False])
def test_an_idea_and_its_option_are_two_factors(lab, record):
    report = analyse(lab.sweep(STARTS, gate, cells=CELLS, extra=with_plugin, record=record))
    assert differences(report.effects) == pytest.approx(
        {"ideas.gate=true": -0.05, "ideas.gate.start=1": 0.02}, abs=0.003
    )
    assert [arm.label for arm in report.arms.values()] == ["gate=false", "gate=true start=0", "gate=true start=1"]
    page = report_document(report)
    assert page.cautions == []
    assert price(report, report.effects[0]) == "parameters +2"
    assert shlex.split(page.fields["winner"]["command"])[3:5] == ["--plugin", "/my ideas/gate.py"]


def test_an_idea_that_is_off_is_the_baseline_at_every_level_of_its_option(lab):
    folder = lab.sweep(STARTS, gate, cells=CELLS)
    by_level = analyse(folder, by="ideas.gate.start").effects_by
    assert [effect.estimate.difference for effect in by_level] == pytest.approx([-0.05, -0.03], abs=0.003)
    moved = analyse(folder, baselines=["ideas.gate.start=1"]).effects
    assert differences(moved) == pytest.approx({"ideas.gate=true": -0.03, "ideas.gate.start=0": -0.02}, abs=0.003)
    assert not [
        line for line in report_document(analyse(folder, tuned=["ideas.gate.start"])).cautions if "gate=false" in line
    ]


@pytest.mark.parametrize("record", [True, False])
def test_an_optimizers_option_is_compared_within_that_optimizer(lab, record):
    scores = {("muon", 0.9): 2, ("lion", 0.9): 2.1, ("lion", 0.5): 2.3}
    for seed in range(3):
        lab.run(lab.noisy(2, seed), seed, {"optim.name": "muon"})
    axes, sets = {"optim": ["lion"], "optim.options.beta": [0.9, 0.5]}, {"lion": {"optim.name": "lion"}}
    lab.sweep(axes, lambda at, _: scores[tuple(at.values())], sets=sets, record=record)
    report = analyse(lab.folder, baselines=["optim=muon"])
    assert differences(report.effects) == pytest.approx({"optim=lion": 0.1, "optim.options.beta=0.5": 0.2}, abs=0.003)


def test_a_callback_is_one_factor_and_stopping_early_is_marked(lab):
    for seed in range(3):
        lab.run(
            lab.noisy(2, seed),
            seed,
            {"callbacks.lr._target_": "lightning.pytorch.callbacks.LearningRateMonitor"} if seed else {},
        )
        lab.run(lab.noisy(2.1, seed), seed, STOPPING, result={"stopped_early": True, "steps": 100, "tokens": 204800})
    page = report_document(analyse(lab.folder))
    assert page.answer == ["callbacks.stop=true hurts."]
    assert page.cautions == ["A callback stopped runs of stop=true early, so they did not use their whole budget."]
    assert "(3 stopped early)" in page.tables["arms"].rows[1][2]
    assert [flatten(spec.config.callbacks, "callbacks.") for spec in confirmation(lab.folder).specs[:2]] == [
        {},
        STOPPING,
    ]


def test_seeds_from_before_an_edit_are_not_pooled_with_those_after(lab):
    def version(mark):
        return lambda at: {"definitions": {"ideas.gate": mark}} if at["ideas.gate"] else {}

    lab.sweep(GATE, lambda at, _: 2 + at["ideas.gate"], seeds=range(5), extra=version("old"))
    report = analyse(lab.sweep(GATE, gate, extra=version("new"), cells=[(True,)]))
    found = [(effect.name, effect.verdict, effect.estimate.seeds) for effect in report.effects]
    assert found == [("ideas.gate=v1", "hurts", 5), ("ideas.gate=v2", "helps", 3)]


def test_keys_and_fields_that_old_runs_lack_change_nothing(lab):
    old = lab.run(2.0, 0).path
    content = json.loads((old / "result.json").read_text())
    del content["flops"], content["stopped_early"]
    (old / "result.json").write_text(json.dumps(content))
    lab.run(
        2.1,
        1,
        {"loss.z_loss": 1e-4, "train.flops": None, "loggers.csv._target_": "nowhere.Logger", "run.name": "other"},
    )
    report = analyse(lab.folder)
    assert (report.factors, [arm.mean("flops") for arm in report.arms.values()]) == ([], [409600 * 6e6])


@pytest.mark.parametrize("record", [True, False])
def test_rates_that_lm_chose_are_no_factor(lab, record):
    rates = {False: 0.02, True: 0.04}

    def chosen(at):
        return {"keys": {"optim.lr": rates[at["ideas.gate"]]}, "automatic": ["optim.lr"] * (lab.count % 3 > 0)}

    lab.sweep(GATE, gate, extra=chosen, record=False)  # each arm's first seed was reused from a plain run
    if record:
        lab.amend(
            rates=[
                Search({"ideas.gate": on}, rate, [[rate, 2.0], [1.0, None], [0.001, 3.0]]) for on, rate in rates.items()
            ]
        )
    report = analyse(lab.folder)
    page = report_document(report)
    assert (page.answer, page.cautions, report.effects[0].estimate.seeds) == (["ideas.gate=true helps."], [], 3)
    assert not record or page.tables["rates"].rows[1] == ["gate=true", "3", "2.0000", "2.0000", "lr=0.04"]
    arms = [(list(spec.config.ideas), spec.config.optim.lr, spec.searched) for spec in confirmation(lab.folder).specs]
    assert arms[:2] == [([], 0.02, []), (["gate"], 0.04, [])]


def test_confirmation_keeps_the_plugins_the_options_and_the_question(lab):
    made_here = {"folder": str(lab.folder / "run")}
    lab.sweep(STARTS, gate, cells=CELLS, extra=lambda at: with_plugin(at) | made_here, metric="best", margin=0.01)
    sweep = confirmation(lab.folder, by="ideas.gate.start")
    assert sweep.specs[-1].withheld_plugins == ["/my ideas/gate.py"]
    assert sweep.specs[-1].config.ideas == {"gate": {"start": 1, "width": 3}}
    assert sweep.question.given == {"by": "ideas.gate.start", "metric": "best", "margin": 0.01}
    assert (sweep.axes, {spec.config.seed for spec in sweep.specs}) == (STARTS, {3, 4, 5})


def test_confirmation_by_a_group_keeps_the_groups_keys(lab):
    sets = {"tiny": {"model.n_layers": 2}, "micro": {"model.n_layers": 6}, "off": {}, "ple": {"model.ple": True}}
    axes = {"arm": ["off", "ple"], "model": ["tiny", "micro"]}
    sweep = confirmation(lab.sweep(axes, lambda *_: 2, sets=sets, by="model"))
    assert (sweep.axes, sweep.question.by) == (axes, "model")
    models = [(spec.config.model.ple, spec.config.model.n_layers) for spec in sweep.specs[:4]]
    assert models == [(False, 2), (False, 6), (True, 2), (True, 6)]


@pytest.mark.parametrize("same_text", [True, False])
def test_a_copy_of_the_text_elsewhere_is_no_confounder(lab, same_text):
    for seed in range(3):
        lab.run(2.0, seed, {"data.path": "a.txt"})
        lab.run(1.9, seed, {"data.path": "b.txt", "model.ple": True}, data_fingerprint="data" if same_text else "other")
    report = analyse(lab.folder)
    assert list(report.changes(report.effects[0])) == ([] if same_text else ["data.path"])
