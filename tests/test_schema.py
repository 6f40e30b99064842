"""What the schema says of a key holds wherever lm meets that key."""

import pytest
from helpers import config_of

from lm.config.settings import DEFAULTS
from lm.errors import UserError
from lm.keys import Kind, OneOf, as_typed
from lm.schema import MARKS, is_of, keys_of, settings_of
from lm.storage.identity import defining_settings


def test_the_keys_that_do_not_define_a_run():
    left_out = DEFAULTS.keys() - defining_settings(DEFAULTS).keys()
    assert {key for key in left_out if not key.startswith(("hardware.", "run.", "wandb."))} == {
        *("data.path", "data.sha256", "data.val_path", "tokenizer.path", "train.init_from", "plugins"),
        *("loss.chunk_tokens", "train.micro_batch_size", "train.recompute"),
        *("train.log_every", "train.save_every", "train.save_minutes"),
    }


def test_a_sections_kind_holds_for_the_keys_that_a_user_names():
    assert is_of("loggers.csv.name", Kind.INCIDENTAL)
    assert not is_of("callbacks.early_stopping.patience", Kind.INCIDENTAL)


@pytest.mark.parametrize("key", [key for key, marks in MARKS.items() if any(isinstance(m, OneOf) for m in marks)])
def test_a_key_with_choices_refuses_any_other(key):
    with pytest.raises(UserError, match=f"{key}=nonsense is not valid: it must be one of"):
        config_of(f"{key}=nonsense")


@pytest.mark.parametrize("key", [key for key in keys_of(Kind.PATH) if not key.startswith(("run.", "train."))])
def test_a_path_is_taken_as_typed_and_made_absolute(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert settings_of(config_of(f"{key}=my text (1).txt"))[key] == str(tmp_path / "my text (1).txt")


@pytest.mark.parametrize(
    ("key", "value"), [("optim.betas", [0.5, 0.25]), ("optim.lr", 1e-5), ("model.ple", True), ("model.d_ff", None)]
)
def test_a_value_can_be_typed_as_it_is_shown(key, value):
    assert settings_of(config_of(f"{key}={as_typed(value)}"))[key] == value


def test_large_levels_have_one_spelling():
    levels = 0.5, 1e-05, 2048.0, 1e6, 4e9, 1.6e10, 1.25e100
    assert list(map(as_typed, levels)) == ["0.5", "1e-05", "2048", "1e6", "4e9", "1.6e10", "1.25e100"]
