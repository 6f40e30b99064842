"""What a command asks of a search: the sweeper's settings, and which keys may have an interval."""

import re
from collections.abc import Iterable

from lm.config.settings import Setting, is_key, is_switch
from lm.errors import UserError, require, require_choice
from lm.keys import Kind, within
from lm.schema import is_of

SWEEPER = re.compile(r"[+~]*hydra[./]sweeper")
DEFAULT_TRIALS = 20  # as in Hydra
MOST_TRIALS = 1000


def trials_asked(overrides: Iterable[str]) -> int:
    """Return each arm's number of trials, which is 0 for the basic sweeper."""
    given = {key: value for key, _, value in (override.lstrip("+~").partition("=") for override in overrides)}
    sweeper = given.pop("hydra/sweeper", "") or "basic"
    require_choice("hydra/sweeper", sweeper, ["basic", "optuna"])
    count = given.pop("hydra.sweeper.n_trials", "") if sweeper == "optuna" else ""
    for key, value in given.items():
        if value:
            raise UserError(
                f"lm would ignore {key}. Beside params, only hydra.sweeper.n_trials has an effect, and only with "
                f"hydra/sweeper=optuna. Leave it out ('~{key}' removes a file's)."
            )
    is_valid = not count or (count.isdecimal() and 2 <= int(count) <= MOST_TRIALS)
    require(is_valid, "hydra.sweeper.n_trials", count, f"from 2 to {MOST_TRIALS:,}")
    return int(count or DEFAULT_TRIALS) if sweeper == "optuna" else 0


def check_searchable(setting: Setting, n_trials: int) -> None:
    """The trials of a search must compare, so they share their text, their budget and their seed."""
    key = setting.key
    is_shared = key == "seed" or within(key, "data", "tokenizer", "hardware", "ablation")
    if is_shared or is_switch(key) or is_of(key, Kind.BUDGET | Kind.INCIDENTAL) or not (is_key(key) or "." in key):
        raise UserError(f"{key}{setting.source.where} cannot be searched. List its levels, as in {key}=A,B.")
    if not n_trials:
        raise UserError(f"The interval of {key} needs hydra/sweeper=optuna. Add that, or list levels, as in {key}=1,2.")
