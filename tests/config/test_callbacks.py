"""`callbacks` and `loggers`."""

import pytest
from helpers import config_of

from lm.config.expand import expand
from lm.errors import UserError

STOPPING = {
    "_target_": "lightning.pytorch.callbacks.EarlyStopping",
    "monitor": "val/score",
    "mode": "min",
    "patience": 3,
}


def test_ready_options_are_chosen_alone_or_in_a_list():
    config = config_of("callbacks=early_stopping", "callbacks.early_stopping.patience=5", "loggers=[csv,tensorboard]")
    assert config.callbacks == {"early_stopping": STOPPING | {"patience": 5}}
    assert [entry["name"] for entry in config.loggers.values()] == ["csv", "tensorboard"]
    assert config_of("callbacks=none", "loggers=null") == config_of("loggers=[]") == config_of()


def test_a_target_is_kept_as_written_and_never_imported(write):
    write("e.yaml", "callbacks:\n  a: {_target_: no.Such, plan: {0: 8, a.b: 1}, rate: 1.0}")
    config = config_of("experiment=e.yaml", "callbacks.a.dir=~/ログ (1)", "+loggers.b={_target_:no.Log,n:1}")
    expected = {"_target_": "no.Such", "plan": {0: 8, "a.b": 1}, "rate": 1.0, "dir": "~/ログ (1)"}
    assert repr(config.callbacks) == repr({"a": expected})
    assert config.loggers == {"b": {"_target_": "no.Log", "n": 1}}


def test_a_callback_is_swept_with_its_arguments():
    request = expand(["callbacks=null,early_stopping", "callbacks.early_stopping.patience=1,2"])
    assert request.axes == {"callbacks": [None, "early_stopping"], "callbacks.early_stopping.patience": [1, 2]}
    assert [cell.config.callbacks.get("early_stopping", {}).get("patience") for cell in request.specs] == [None, 1, 2]


def test_callbacks_are_removed_and_replaced(stored, write, capsys):
    assert list(config_of("callbacks=[early_stopping,profiler]", "~callbacks.profiler").callbacks) == ["early_stopping"]
    file = stored("callbacks=early_stopping")
    assert expand([], file).specs[0].config.callbacks == {"early_stopping": STOPPING}
    for word in "callbacks=null", "~callbacks", "~callbacks.early_stopping", "callbacks.early_stopping=null":
        assert expand([word], file).specs[0].config.callbacks == {}
    write("e.yaml", "defaults: [{override /callbacks: profiler}]\ncallbacks: {profiler: {skip: 1}}")
    assert config_of("experiment=e.yaml").callbacks["profiler"]["skip"] == 1
    assert config_of("experiment=e.yaml", "callbacks=null").callbacks == {}
    assert "callbacks.profiler.skip in e.yaml does nothing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("callbacks.mine.patience=1", "callbacks.mine has no _target_"),
        ("callbacks.mine={}", "callbacks.mine._target_="),
        ("loggers.csv=true", "loggers=csv"),
        ("loggers.a._target_=3", "package.module.Class"),
        ("loggers=tb", "csv, tensorboard"),
    ],
)
def test_an_entry_needs_a_target(word, expected):
    with pytest.raises(UserError, match=expected):
        expand([word])


def test_a_callback_that_stays_is_pointed_out(write, capsys):
    write("e.yaml", "callbacks: {mine: {_target_: a.B}}")
    assert list(config_of("experiment=e.yaml", "~callbacks.mein", "callbacks=null").callbacks) == ["mine"]
    said = capsys.readouterr().err
    assert "~callbacks.mein does nothing" in said
    assert "'~callbacks' removes them all" in said
