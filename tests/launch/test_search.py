"""hydra/sweeper=optuna: what a command asks for, the sampler, and whole searches on tiny runs."""

import json
import math
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import runs_in, same_weights

import lm
from lm.config.expand import expand
from lm.errors import UserError
from lm.launch.search import next_points
from lm.reporting import analyse
from lm.reporting.collecting.factors import Factor
from lm.reporting.plots.figures import draw_plots
from lm.reporting.statistics.contrasts import ArmScores, ScoreGrid
from lm.storage.records import ArmId
from lm.storage.sweep_record import Interval, Search, read_sweep_record
from lm.train import main

OPTUNA = "hydra/sweeper=optuna"
DROPOUT = "model.dropout=interval(0,0.3)"
RATE = "optim.lr=tag(log,interval(3e-3,0.1))"


def test_intervals_are_searched_and_the_other_axes_stay_arms():
    sweep = expand([OPTUNA, RATE, "optim=muon,adamw", "optim.momentum=interval(0.5,0.9)", "optim.warmup=interval(0,9)"])
    muon, adamw = sweep.specs
    both = {"optim.lr": Interval(0.003, 0.1, log=True), "optim.warmup": Interval(0, 9)}
    assert (muon.intervals, adamw.intervals) == (both | {"optim.momentum": Interval(0.5, 0.9)}, both)
    assert (sweep.axes, muon.n_trials, adamw.n_trials) == ({"optim": ["muon", "adamw"]}, 20, 20)
    assert (muon.config.optim.lr, adamw.config.optim.lr) == (0.03, 0.002)
    assert isinstance(muon.intervals["optim.warmup"].low, int)


def test_an_idea_that_is_off_has_no_option_to_search():
    off, on = expand([OPTUNA, "ideas.softcap=false,true", "ideas.softcap.cap=interval(5,50)"]).specs
    assert (off.searched, off.n_trials, on.searched) == ([], 0, ["ideas.softcap.cap"])


def test_the_command_line_replaces_an_experiments_interval():
    spec = expand(["experiment=tuned", "optim.lr=0.01", "hydra.sweeper.n_trials=5"]).specs[0]
    assert (spec.searched, spec.n_trials, spec.config.optim.lr) == (["optim.weight_decay", "model.dropout"], 5, 0.01)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (DROPOUT, "needs hydra/sweeper=optuna"),
        (OPTUNA, "nothing to search"),
        ("hydra/sweeper=ax", "one of basic, optuna"),
        ("hydra.sweeper.n_trials=3", "would ignore hydra.sweeper.n_trials"),
        (f"{OPTUNA} {DROPOUT} hydra.sweeper.n_jobs=2", "would ignore hydra.sweeper.n_jobs"),
        (f"{OPTUNA} {DROPOUT} hydra/sweeper/sampler=tpe", "would ignore hydra/sweeper/sampler"),
        (f"{OPTUNA} {DROPOUT} hydra.sweeper.n_trials=0", "from 2 to"),
        (f"{OPTUNA} {DROPOUT} optim.lr=auto", "a search of its own"),
        (f"{OPTUNA} {DROPOUT} ablation.minutes=5", "Leave out ablation.minutes"),
        (f"{OPTUNA} model.dropout=interval(0.3,0)", r"interval\(LOW,HIGH\)"),
        (f"{OPTUNA} {DROPOUT},0.5", "cannot be read"),
        (f"{OPTUNA} optim.lr=tag(log,interval(0,1))", "LOW above 0"),
        (f"{OPTUNA} model.dropout=interval(0,2)", "model.dropout=2"),
        (f"{OPTUNA} model.dropuot=interval(0,1)", "Did you mean model.dropout"),
        (f"{OPTUNA} model.ple=interval(0,1)", "takes no number"),
        (f"{OPTUNA} train.epochs=interval(1,4)", "cannot be searched"),
        (f"{OPTUNA} seed=interval(1,4)", "cannot be searched"),
        (f"{OPTUNA} optim=adamw optim.momentum=interval(0,0.9)", "No arm makes use"),
        (f"{OPTUNA} {DROPOUT} optim.weight_decay=${{model.dropout}}", "optim.weight_decay would follow"),
    ],
)
def test_what_a_search_cannot_honour_is_refused(words, expected):
    with pytest.raises(UserError, match=expected):
        expand(words.split())


@pytest.mark.parametrize(
    ("interval", "drawn"),
    [("model.d_model=interval(32,64)", "model.d_model=33"), ("ideas.mine.size=interval(1,9)", "ideas.mine.size=9")],
)
def test_an_invalid_value_in_an_interval_is_refused_before_any_trial(small, interval, drawn):
    Path("mine.py").write_text(
        "import lm\n@lm.idea\ndef mine(model, size: int = 1):\n    assert size < 9\n    model.norm.weight.data += size"
    )
    with pytest.raises(UserError, match=f"could try {drawn},"):
        lm.sweep(*small, "plugins=mine.py", "ideas.mine=true", OPTUNA, interval)
    assert not runs_in("runs/default/.trials")


def test_the_search_gets_nearer_than_a_grid_and_keeps_away_from_divergence():
    def score(rate, decay):
        return math.inf if rate > 0.05 else math.log10(rate / 0.012) ** 2 + (decay - 0.55) ** 2

    intervals = {"rate": Interval(0.001, 0.1, log=True), "decay": Interval(0.0, 1.0)}
    trials = []
    while len(trials) < 12:
        trials += [(point, score(*point)) for point in next_points((0.2, 0.1), intervals, trials)]
    grid = [score(10 ** (-3 + (x + 0.5) / 2), (y + 0.5) / 3) for x in range(4) for y in range(3)]
    assert trials[0] == ((0.1, 0.1), math.inf)
    assert min(score for _, score in trials) < min(grid) / 2


@pytest.mark.parametrize(("best", "way"), [(0.01, None), (0.5, None), (0.99, "higher")])
def test_a_best_value_at_an_edge_gets_a_warning_unless_it_is_zero(best, way):
    search = Search({}, 0.03, [[0.3, None], [best, 2.0]], {"model.dropout": Interval(0.0, 1.0)})
    assert [warning.split()[-2] for warning in search.edge_warnings()] == [way] * bool(way)


def test_the_luck_of_two_searches_widens_the_interval_and_that_of_one_does_not():
    def estimate(*search_errors):
        scores = {0: 2.0, 1: 2.1, 2: 2.2}, {0: 1.98, 1: 2.079, 2: 2.181}
        arms = {ArmId(arm=arm): ArmScores("", scores[arm], search_error=search_errors[arm]) for arm in (0, 1)}
        return ScoreGrid([Factor("arm", (0, 1))], arms).contrasts()[0].estimate

    error = Search({}, 0.03, [[0.1, 2.02], [0.2, None], [0.3, 2.0], [0.4, 2.01], [0.5, 3]], {"a": Interval(0, 1)}).error
    assert error == pytest.approx(0.01)
    assert estimate(0, error).high == estimate(0, 0).high < 0 < estimate(error, error).high
    assert estimate(error, error).half_width == pytest.approx(math.hypot(0.002484, 1.96 * 0.01 * 2**0.5), rel=1e-3)


def test_a_best_point_that_was_tried_again_does_not_hide_the_luck_of_a_search():
    trials = [[1.0, 2.0]] * 3 + [[0.2, 2.01], [0.5, 2.02]]
    assert Search({}, 0.03, trials, {"a": Interval(0.0, 1.0)}).error == pytest.approx(0.01)


def test_a_narrow_interval_is_searched_between_its_ends():
    _, *drawn = next_points((0.9,), {"momentum": Interval(0.999, 0.9999)}, [])
    assert all(0.999 < value < 0.9999 for (value,) in drawn)


def test_minutes_cannot_hold_trials_of_other_sizes_equal(small):
    words = [word for word in small if not word.startswith("train.steps")]
    with pytest.raises(UserError, match=r"Set train\.flops"):
        lm.sweep(*words, "train.minutes=0.001", OPTUNA, "model.d_ff=interval(8,200)")


def test_a_search_claims_neither_another_score_nor_a_rate_that_it_did_not_choose(small, text_folder, capsys):
    sources = f"data.path=[{text_folder}/1*.txt,{text_folder}/2.txt]"
    lm.sweep(*small, sources, OPTUNA, DROPOUT, "hydra.sweeper.n_trials=2", "ablation.score=val_bpb_by_source.2.txt")
    assert "may be better for val_bpb_by_source.2.txt" in capsys.readouterr().err
    assert "(chosen by lm)" not in Path("runs/default/report.md").read_text()


def test_a_search_that_is_stopped_twice_ends_as_one_left_alone(small, in_step):
    words = [*small, "model.n_layers=1", "train.steps=4", "model.ple=false,true"]
    words += [OPTUNA, "hydra.sweeper.n_trials=5", RATE, DROPOUT]

    def interrupt_in_run(pattern, count, module):
        if len([*Path("runs/default").glob(pattern)]) >= count:
            signal.raise_signal(signal.SIGINT)
        else:
            in_step(2, partial(interrupt_in_run, pattern, count))

    for count in 3, 10:
        in_step(2, partial(interrupt_in_run, ".trials/*/manifest.json", count))
        with pytest.raises(KeyboardInterrupt):
            lm.sweep(*words)
    for root in "runs", "alone":
        main(["-m", *words, f"run.root={root}"])
    stopped, alone = (read_sweep_record(Path(root, "default")) for root in ("runs", "alone"))
    assert (stopped.rates, stopped.jobs) == (alone.rates, alone.jobs)
    assert all(map(same_weights, runs_in("runs/default"), runs_in("alone/default")))

    for search in alone.rates:
        assert (len(search.trials), search.trials[0][:2]) == (5, [0.03, 0.1])
        own = [
            run.config() for run in runs_in("alone/default") if run.config()["model"]["ple"] in search.levels.values()
        ]
        assert [[config["optim"]["lr"], config["model"]["dropout"]] for config in own] == [search.best_trial[:2]]
    trials = runs_in("alone/default/.trials")
    assert {trial.config()["seed"] for trial in trials}.isdisjoint([0])
    assert runs_in("alone/default")[0].manifest().val_fingerprint != trials[0].manifest().val_fingerprint
    report = json.loads(Path("alone/default/report.json").read_text())
    assert ([effect["factor"] for effect in report["effects"]], report["exploratory"]) == (["model.ple"], False)
    assert not any("together" in warning for warning in report["warnings"])
    assert "rates" in draw_plots(analyse(Path("alone/default")), "svg")


def test_with_no_other_axis_the_best_is_compared_with_the_defaults(small):
    words = [*small, "optim.lr=1e-5", OPTUNA, "optim.lr=tag(log,interval(1e-5,0.1))"]
    [effect] = lm.sweep(*words, "hydra.sweeper.n_trials=2").effects.itertuples()
    assert (effect.baseline, effect.level) == ("defaults", "tuned")
    assert effect.difference < 0
    lm.sweep(*words, "hydra.sweeper.n_trials=3")
    [beside] = Path("runs").glob("default-*")  # a folder's arms are all tuned alike
    assert read_sweep_record(beside).rates[0].trials[:2] == read_sweep_record(Path("runs/default")).rates[0].trials


def test_only_a_search_of_intervals_needs_optuna(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(UserError, match="'search' extra"):
        lm.sweep(*small, OPTUNA, DROPOUT)
