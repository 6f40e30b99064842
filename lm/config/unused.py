"""Finding the settings that would have no effect, so that none is ignored in silence."""

import itertools

from lm.config.request import Request
from lm.config.settings import (
    OPEN_SECTIONS,
    OPTIMIZER_OPTIONS,
    SECTIONS,
    SWEEP_KEYS,
    TARGET_SECTIONS,
    Resolved,
    displaced_by,
    is_key,
    latest,
    unknown_key,
)
from lm.config.starting_model import describes_the_tokenizer
from lm.config.sweep import RunSpec
from lm.console import note_once, warn_once
from lm.errors import UserError
from lm.keys import is_option_of, owner, within
from lm.plugins.decorators import BUILT_IN_SCHEDULES
from lm.schema import BUDGET_KEYS, Config

TOKENIZER_KEYS = "tokenizer.type", "tokenizer.vocab_size", "tokenizer.path"
REMOVABLE = *SECTIONS, *OPEN_SECTIONS, *SWEEP_KEYS, "ablation"


def unused_keys(config: Config) -> dict[str, str]:
    """Return the keys that have no effect in this config, each with the reason."""
    model = config.model
    optim = config.optim
    has_no_final_rate = optim.schedule not in BUILT_IN_SCHEDULES or optim.schedule == "constant"
    rules = [
        (not model.ple, ["model.d_ple", "model.ple_source"], "model.ple is false"),
        (model.arch == "gpt2", ["model.rope_base"], "the gpt2 family has no rotary positions"),
        (model.memory and model.memory < model.context, ["model.memory"], "it is shorter than model.context"),
        (model.arch == "gemma", ["model.qk_norm"], "the gemma family always normalises queries and keys"),
        (optim.name == "adamw", ["optim.momentum", "optim.adamw_lr_ratio"], "the optimizer is AdamW, and not Muon"),
        (optim.schedule != "wsd", ["optim.decay_fraction"], f"optim.schedule is {optim.schedule}"),
        (has_no_final_rate, ["optim.final_lr_ratio"], f"optim.schedule is {optim.schedule}"),
        (optim.schedule == "wsd" and not optim.decay_fraction, ["optim.final_lr_ratio"], "optim.decay_fraction is 0"),
        (config.data.val_path, ["data.split", "data.val_fraction"], "data.val_path gives the validation text"),
        (config.train.frozen, ["train.lora", "optim.lr", *BUDGET_KEYS], "train.frozen is true"),
        (config.tokenizer.path, TOKENIZER_KEYS[:2], "tokenizer.path gives the tokenizer"),
        (config.train.init_from, TOKENIZER_KEYS, "the model of train.init_from keeps its own tokenizer"),
    ]
    return {key: reason for applies, keys, reason in rules if applies for key in keys}


def check_unused(request: Request, runs: list[RunSpec], swept: list[str], defaults: Resolved) -> None:
    """Warn of each setting that no run uses, or refuse it. `defaults` are the settings below the overrides."""
    _check_arms(request, runs)
    _check_options(runs)

    in_files = itertools.chain(*request.experiments.values(), *request.arms.values())
    earlier = defaults | {setting.key: setting for setting in in_files}
    for setting in request.command_line:
        key = setting.key
        if not setting.removes:
            earlier[key] = setting
        elif not (is_key(key) or request.conf.is_group(key) or key in REMOVABLE):
            raise unknown_key(key)
        elif key != "ablation" and not displaced_by(setting, earlier):
            warn_once(f"~{key} does nothing, since that key is not set, or is already at its default.")

    for section in TARGET_SECTIONS:
        choice = latest(request.command_line, section)
        left = list(getattr(runs[0].config, section))
        if choice and not choice.swept and section not in runs[0].choices and left:
            note_once(f"{section}.{left[0]} stays, since {section}= did not add it. '~{section}' removes them all.")

    # A swept key is left to the planner, which can also tell whether it changes the tokens.
    unused = [unused_keys(run.config) for run in runs]
    for key in sorted(set(unused[0]).intersection(*unused).difference(swept)):
        for run in runs:
            if not run.gives(key) or run.sources[key].complete:
                continue
            problem = f"{key}{run.sources[key].where} does nothing, since {unused[0][key]}."
            if key not in TOKENIZER_KEYS:
                warn_once(problem)
            elif not describes_the_tokenizer(run.config, key.removeprefix("tokenizer.")):
                raise UserError(f"{problem} Leave the key out, or add '~{key}' if a file sets it.")


def _check_arms(request: Request, runs: list[RunSpec]) -> None:
    """Warn where a setting outside the arms changes what an arm's name stands for."""

    def arms_that_set(key: str) -> list[str]:
        return [name for name, arm in request.arms.items() if any(key in _implied(s.key) for s in arm if not s.removes)]

    for setting in request.command_line:
        for key in _implied(setting.key):
            if names := ", ".join(arms_that_set(key)):
                warn_once(f"The command line overrides {key} in the arms {names}, so their names may mislead.")
    for name in runs[0].config.ideas:
        idea = f"ideas.{name}"
        is_switched = any(latest(arm, idea) for arm in request.arms.values())
        if is_switched and all(name in run.config.ideas for run in runs) and arms_that_set(idea) != list(request.arms):
            warn_once(f"{idea} is on even in the arms that do not name it. Give those arms {idea}=false.")


def _implied(key: str) -> list[str]:
    """Setting an idea's option also sets the idea."""
    return [key, owner(key)] if is_option_of(key, "ideas") else [key]


def _check_options(runs: list[RunSpec]) -> None:
    """An option needs its schedule, idea, callback or logger in at least one run."""
    sections = "ideas", *TARGET_SECTIONS
    present = {f"{section}.{name}" for run in runs for section in sections for name in getattr(run.config, section)}
    present |= {f"{OPTIMIZER_OPTIONS}.{name}" for run in runs for name in run.config.optim.options}
    for run in runs:
        for key, source in run.sources.items():
            if within(key, OPTIMIZER_OPTIONS) and key not in present and not source.complete:
                name = key.replace(OPTIMIZER_OPTIONS, "optim")
                warn_once(f"{name}{source.where} does nothing, since no job uses its schedule.")
            if not is_option_of(key, *sections) or (entry := owner(key)) in present:
                continue
            section = key.split(".")[0]
            if section == "ideas":
                if not (source.complete or source.is_default):
                    warn_once(f"{key}{source.where} does nothing, since {entry} is off in every job.")
            elif section in run.sources and run.sources[section].rank > source.rank:
                warn_once(f"{key}{source.where} does nothing, since {section}= has left {entry} out.")
            else:
                raise UserError(
                    f"{entry}{source.where} has no _target_. Write {entry}._target_=package.module.Class, "
                    f"or choose a built-in one with {section}=NAME."
                )
