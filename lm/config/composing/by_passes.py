"""Settings that follow the number of passes over the text: `${by_passes:0@1,0.15@4}` is 0 at one and 0.15 at four."""

import math
import re
from dataclasses import dataclass

import numpy as np

from lm.config.precedence import Resolved, Setting
from lm.errors import UserError
from lm.keys import within
from lm.schema import Config, overridden, settings_of

OPENING = "${by_passes:"
NUMBER = r"\d*\.?\d+(?:e-?\d+)?"
POINT = rf"({NUMBER})@({NUMBER})"


@dataclass(frozen=True)
class Rule:
    """A rule gives a key's value for any number of passes, by linear interpolation over their logarithm."""

    points: dict[float, float]  # the value by the number of passes, the fewest first

    def at(self, passes: float) -> float:
        """Between two points, each doubling of the passes adds as much. Beyond them, the nearest holds."""
        value = float(np.interp(math.log(passes), np.log(list(self.points)), list(self.points.values())))
        return value if value in self.points.values() else float(f"{value:.2g}")

    @property
    def text(self) -> str:
        return OPENING + ",".join(f"{value:g}@{passes:g}" for passes, value in self.points.items()) + "}"


Rules = dict[str, Rule]  # by key


def take_rules(resolved: Resolved) -> tuple[Resolved, Rules]:
    """Until the run's length is known, such a key has its value for the fewest passes."""
    rules = {key: _read(setting) for key, setting in resolved.items() if str(setting.value).startswith(OPENING)}
    for setting in resolved.values():
        for key in rules:
            if re.search(rf"(?<!\\)\$\{{{re.escape(key)}\}}", str(setting.value)):
                raise UserError(f"{setting.key} refers to {key}, which follows the passes. Give either one a number.")
    first = {key: Setting(key, [next(iter(rule.points.values()))], resolved[key].source) for key, rule in rules.items()}
    return resolved | first, rules


def _read(setting: Setting) -> Rule:
    text = setting.value.replace(" ", "").removeprefix(OPENING)
    if setting.swept:
        raise UserError(f"A rule cannot be a level of {setting.key}. Compare it through ablation.arms.")
    points = [(float(passes), float(value)) for value, passes in re.findall(POINT, text)]
    passes = [0, *(passes for passes, _ in points)]
    if not re.fullmatch(rf"{POINT}(,{POINT})*\}}", text) or passes != sorted(set(passes)):
        raise UserError(
            f"{setting.key}={setting.value}{setting.source.where} is not valid: list VALUE@PASSES with the passes "
            f"rising, as in {Rule({1: 0, 4: 0.15}).text}."
        )
    return Rule(dict(points))


def rules_in_force(rules: Rules, config: Config) -> Rules:
    """Check the rules, and leave out those of ideas that are off."""
    settings = settings_of(config)
    rules = {key: rule for key, rule in rules.items() if key in settings}
    for key, rule in rules.items():
        if key == "optim.lr" or not (within(key, "model", "optim", "loss", "ideas") and type(settings[key]) is float):
            raise UserError(
                f"{key} cannot follow the passes. That is for fractions such as model.dropout, optim.weight_decay or "
                "an idea's option. Give it a plain value."
            )
        for passes in rule.points:
            fitted(config, {key: rule}, passes)  # refuses a value that the key cannot have
    return rules


def fitted(config: Config, rules: Rules, passes: float) -> Config:
    """The config with each rule's value for that many passes."""
    return overridden(config, {key: rule.at(passes) for key, rule in rules.items()})


def describe(rules: Rules, passes: float) -> str:
    lines = [f"Fitted to {passes:,.2f} passes (set a key yourself to overrule this):"]
    for key, rule in rules.items():
        points = ", ".join(f"{value:g} at {at:g}" for at, value in rule.points.items())
        lines.append(f"  {key}={rule.at(passes):g}, by the rule {points} passes")
    return "\n".join(lines)
