"""Lightning's callbacks and loggers."""

import csv
import signal
from pathlib import Path

import pytest
from helpers import job_of, losses_of, same_weights, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lm
from lm.cli import main as command
from lm.train import main

MINE = """
from lightning.pytorch import Callback

class Count(Callback):
    def __init__(self, stop_at=0):
        self.validations, self.stop_at = 0, stop_at

    def on_train_batch_start(self, trainer, *_):
        trainer.should_stop = trainer.global_step + 1 == self.stop_at

    def on_validation_end(self, trainer, module):
        self.validations += 1
        module.log("seen", 100.0 * trainer.global_step + self.validations)

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state):
        self.validations = state["validations"]

class Rate(Callback):
    def on_train_batch_start(self, trainer, *_):
        trainer.optimizers[0].param_groups[0]["lr"] = 1.0

class Broken(Callback):
    def on_validation_end(self, *_):
        raise KeyError("oops")
"""
CALLBACKS = "lightning.pytorch.callbacks"


@pytest.fixture
def mine(small):
    Path("mine.py").write_text(MINE)
    return [*small, "callbacks.mine._target_=mine.Count"]


def failure(arguments, capsys):
    with pytest.raises(SystemExit):
        main(list(arguments))
    return capsys.readouterr().err


def test_watching_changes_nothing_and_loggers_get_the_metrics(small):
    watchers = (
        "loggers=[csv,tensorboard]",
        "callbacks=profiler",
        f"callbacks.lr._target_={CALLBACKS}.LearningRateMonitor",
    )
    watchers += f"callbacks.save._target_={CALLBACKS}.ModelCheckpoint", "callbacks.save.save_last=true"
    plain, watched = train(*small), train(*small, *watchers, "run.name=watched")
    assert (plain.path.name, losses_of(plain)) == (watched.path.name, losses_of(watched))
    expected = [(step, pytest.approx(bpb)) for step, _, bpb in losses_of(plain) if bpb]
    rows = csv.DictReader(next(watched.path.glob("csv/*/metrics.csv")).read_text().splitlines())
    assert [(int(row["step"]), float(row["val/bpb"])) for row in rows if row["val/bpb"]] == expected
    events = EventAccumulator(str(watched.path / "tensorboard/version_0")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("val/bpb")] == expected
    assert (watched.path / "lightning_checkpoints/last.ckpt").exists()
    assert "aten::mm" in (watched.path / "profile/summary.txt").read_text()


def test_a_callback_that_can_act_is_part_of_the_run_with_its_code(small, mine):
    ids = {job_of(*small).id, job_of(*mine).id, job_of(*mine, "callbacks.mine.stop_at=3").id}
    ids.add(job_of(*mine, "train.eval_every=1").id)
    Path("mine.py").write_text(MINE.replace("100.0", "10.0"))
    assert len(ids | {job_of(*mine).id}) == 5


def test_a_callback_goes_on_where_it_was_and_can_stop_within_a_step(mine, in_step, capsys):
    arguments = *mine, "callbacks.mine.stop_at=7", "train.micro_batch_size=2"
    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    failure(arguments, capsys)
    run = train(*arguments)
    assert [row["seen"] for row in run.metrics() if "val/bpb" in row] == [201, 402, 603, 704]
    assert (run.result().steps, run.result().tokens, run.result().stopped_early) == (7, 7 * 64, True)


def test_early_stopping_ends_a_run_and_the_report_says_so(small, capsys):
    run = train(*small, "callbacks=early_stopping", "callbacks.early_stopping.min_delta=9", "train.eval_every=1")
    assert "stopped it at step 4 of 8" in capsys.readouterr().out
    assert run.result().val_bpb == run.metrics()[-1]["val/bpb"]
    assert "early" in " ".join(lm.report("runs").warnings)


def test_averaged_weights_are_scored_saved_and_resumed(small, in_step, capsys):
    arguments = *small, f"callbacks.ema._target_={CALLBACKS}.EMAWeightAveraging", "callbacks.ema.decay=0.8"
    whole = train(*arguments, "run.name=whole")
    assert whole.result().val_bpb > train(*small).result().val_bpb
    command(["eval", str(whole.path)])
    assert f"{whole.result().val_bpb:.4f} bits per byte, loss" in capsys.readouterr().out
    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    failure(arguments, capsys)
    assert same_weights(train(*arguments), whole)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("callbacks.mine._target_=mine.Nothing", "cannot be found"),
        ("callbacks.mine._target_=nowhere.Count", "plugins=FILE"),
        ("callbacks.mine._target_=torch.nn.Tanh", "is not a Callback"),
        ("callbacks.mine.stop=1", "Its arguments are stop_at"),
        (f"callbacks.mine._target_={CALLBACKS}.LearningRateFinder", "optim.lr=auto"),
        ("callbacks.mine._target_=mine.Rate", "optim.schedule"),
        ("callbacks.mine._target_=mine.Broken", 'mine.py", line 27, in on_validation_end'),
        ("callbacks=early_stopping callbacks.early_stopping.monitor=val_loss", "val/loss"),
        ("callbacks=early_stopping callbacks.early_stopping.mode=low", "min, max"),
    ],
)
def test_a_bad_callback_gets_one_message(mine, capsys, words, expected):
    assert expected in failure([*mine, *words.split()], capsys)


def test_a_target_inside_a_list_is_built_and_is_part_of_the_run(small):
    code = (
        "import pathlib\nfrom lightning.pytorch import Callback\n\n"
        "class Part:\n    word = 'one'\n\n"
        "class Whole(Callback):\n    def __init__(self, parts):\n"
        "        pathlib.Path('built').write_text(f'{parts[0].word} {parts[1].numerator}')\n"
    )
    parts = "[{_target_:listed.Part},{_target_:fractions.Fraction,_args_:[3,4]}]"
    words = *small, "plugins=listed.py", "callbacks.mine._target_=listed.Whole", f"callbacks.mine.parts={parts}"
    ids = set()
    for word in "one", "three":
        Path("listed.py").write_text(code.replace("one", word), encoding="utf-8")
        ids.add(job_of(*words).id)
        assert Path("built").read_text(encoding="utf-8") == f"{word} 3"
    assert len(ids) == 2
