"""seed=auto and optim.lr=auto."""

import json
import math
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import config_of, losses_of, runs_in
from hypothesis import given
from hypothesis import strategies as st

import lm
from lm.launch.search import MOST_RATES, next_rates
from lm.storage.sweep_record import read_sweep_record
from lm.train import main
from lm.training.job import load_corpus


@given(st.integers(-7, 7), st.integers(1, 9))
def test_the_grid_widens_until_the_best_rate_is_inside(best, diverges_after):
    def score(rate):
        return math.inf if math.log2(rate) >= best + diverges_after else (math.log2(rate) - best) ** 2

    trials = []
    while points := next_rates(1.0, trials):
        trials += [(point, score(*point)) for point in points]
    rates = [rate for (rate,), _ in trials]
    assert min(rates) < min(rates, key=score) == 2**best < max(rates)
    assert len(rates) <= min(MOST_RATES, 3 + abs(best))


def test_trials_see_no_validation_text_and_do_not_train_on_what_they_are_scored_on(small):
    real = load_corpus(config_of(*small))
    trial = real.for_trials()
    assert np.array_equal(np.sort(np.concatenate((trial.train, trial.val))), np.sort(real.train))
    assert trial.val_bytes == len(real.tokenizer.decode(trial.val[1:].tolist()).encode())
    assert len({real.fingerprint, trial.fingerprint, real.val_fingerprint, trial.val_fingerprint}) == 4


def test_one_run_chooses_its_rate_once(small, capsys):
    main([*small, "optim.lr=auto"])
    [run], trials = runs_in("runs/default"), runs_in("runs/default/.trials")
    rates = sorted(trial.config()["optim"]["lr"] for trial in trials)
    assert rates[0] < run.config()["optim"]["lr"] < rates[-1]
    assert run.config()["optim"]["lr"] == min(trials, key=lambda trial: trial.result().val_bpb).config()["optim"]["lr"]
    assert all(trial.config()["seed"] != run.config()["seed"] for trial in trials)
    variants = [trial.manifest().variant for trial in trials]
    assert sorted((each.role, each.overrides["optim.lr"]) for each in variants) == [("trial", rate) for rate in rates]
    capsys.readouterr()
    main([*small, "optim.lr=auto"])
    assert "bits per byte, 0 s" not in capsys.readouterr().out
    assert len(runs_in("runs/default/.trials")) == len(trials)


def test_the_trials_of_arms_that_mask_differently_are_scored_on_the_same_tokens(small, monkeypatch):
    monkeypatch.setattr("lm.launch.search.next_rates", lambda start, trials: [] if trials else [(start,)])
    lm.sweep(*small, "tokenizer.symbols=['<url>']", "loss.ignore_symbols=[],['<url>']", "optim.lr=auto")
    [plain] = [run for run in runs_in("runs/default/.trials") if not run.config()["loss"]["ignore_symbols"]]
    [(_, score)] = read_sweep_record(Path("runs/default")).rates[0].trials
    assert score == plain.result().scores_without(frozenset({("symbol", "<url>")})).final != plain.result().val_bpb


def test_a_dry_run_gives_the_shortest_and_the_longest_time(small, capsys):
    main(["-m", *small, "model.ple=false,true", "seed=auto", "optim.lr=auto", "run.dry=true"])
    assert "at the shortest and" in capsys.readouterr().out
    assert not Path("runs").exists()


def test_a_sweep_that_is_stopped_twice_ends_as_one_left_alone(small, monkeypatch, in_step):
    monkeypatch.setattr("lm.launch.sweep.INTERIM_SEEDS", (3, 5))
    # Another dropout rate by a hair changes nothing that three seeds can show, and a margin of 0 keeps it open.
    arguments = (
        "-m",
        *small,
        "model.dropout=0.1,0.102",
        "seed=auto",
        "optim.lr=auto",
        "ablation.margin=0",
        "train.steps=4",
        "train.eval_every=4",
        "model.n_layers=1",
    )

    def interrupt_in_run(pattern, count, module):
        if len([*Path("runs/default").glob(pattern)]) >= count:
            signal.raise_signal(signal.SIGINT)
        else:
            in_step(2, partial(interrupt_in_run, pattern, count))

    for pattern, count in (".trials/*/manifest.json", 3), ("*/manifest.json", 8):
        in_step(2, partial(interrupt_in_run, pattern, count))
        with pytest.raises(KeyboardInterrupt):
            lm.sweep(*arguments)
    for root in "runs", "alone":
        main([*arguments, f"run.root={root}"])
    stopped, alone = (
        [json.loads(Path(root, "default", name).read_text()) for name in ("sweep.json", "report.json")]
        for root in ("runs", "alone")
    )
    assert (stopped[0]["rates"], stopped[0]["jobs"]) == (alone[0]["rates"], alone[0]["jobs"])
    assert (stopped[1]["effects"], stopped[1]["exploratory"]) == (alone[1]["effects"], False)
    assert stopped[1]["effects"][0]["seeds"] == 5
    assert [*map(losses_of, runs_in("runs/default"))] == [*map(losses_of, runs_in("alone/default"))]
