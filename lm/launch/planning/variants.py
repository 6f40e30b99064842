"""Deriving a run from another. Rungs, trials, proxy runs and confirmations are all made here."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from lm.config.sweep import RunSpec
from lm.schema import BUDGET_KEYS, Config, Settings
from lm.storage.records import Role, Variant


def derive(spec: RunSpec, role: Role, overrides: Settings, budget_multiple: float | None = None) -> RunSpec:
    """Return the spec with the overrides applied, and with a description of that for the run's manifest."""
    derived = spec.with_config(overridden(spec.config, overrides), *overrides)
    return replace(derived, variant=Variant(role, spec.variant.overrides | overrides, budget_multiple))


def overridden(config: Config, overrides: Settings) -> Config:
    """Return the config with these values of dotted keys. A new budget replaces the old one."""
    if overrides.keys() & BUDGET_KEYS:
        overrides = dict.fromkeys(BUDGET_KEYS) | overrides
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        sections[section][name] = value
    changes = sections.pop("", {})
    for section, values in sections.items():
        changes[section] = replace(getattr(config, section), **values)
    return replace(config, **changes)
