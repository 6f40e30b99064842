"""Where each job sits on the axes of its sweep."""

from dataclasses import asdict
from typing import Any

from lm.config.compose import Composed
from lm.config.keys import OPTIMIZER_OPTIONS, TARGET_SECTIONS, is_key, owner, within

ABSENT: Any = object()  # the level of an option whose idea, optimizer or callback the job does not have


def values_of(job: Composed, keys: list[str]) -> dict[str, Any]:
    nested = asdict(job.config)
    return {key: _value(job, nested, key) for key in keys}


def _value(job: Composed, nested: dict[str, Any], key: str) -> Any:
    if not is_key(key):
        return job.choices.get(key)
    if within(key, "ideas") and key == owner(key):
        return key.removeprefix("ideas.") in job.config.ideas
    value: Any = nested
    for part in _as_option(job, key).split("."):
        if not isinstance(value, dict) or part not in value:
            is_there = within(key, *TARGET_SECTIONS) and f"{owner(key)}._target_" in job.winners
            return None if is_there else ABSENT  # an argument that is left to its class is a level of its own
        value = value[part]
    return value


def _as_option(job: Composed, key: str) -> str:
    """A key such as optim.weight_decay is a plug-in optimizer's option, where that has one of the name."""
    option = key.replace("optim", OPTIMIZER_OPTIONS, 1)
    return option if within(key, "optim") and key.removeprefix("optim.") in job.config.optim.options else key


def axis_name(key: str, jobs: list[Composed]) -> str:
    names = {_as_option(job, key) for job in jobs}
    return names.pop() if len(names) == 1 else key


def at_first_level(values: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A job that lacks an option sits at its first level. An option that every job lacks is left out."""
    first: dict[str, Any] = {}
    for row in values:
        first = {key: value for key, value in row.items() if value is not ABSENT} | first
    return [{key: first[key] if row[key] is ABSENT else row[key] for key in row if key in first} for row in values]
