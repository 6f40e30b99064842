"""Settings that would have no effect. One may be idle in some runs of a sweep, but not unnoticed in all."""

from lm.config.composing.starting_model import has_own_value
from lm.config.experiments import Request
from lm.config.groups import Conf
from lm.config.keys import OPEN_SECTIONS, OPTIMIZER_OPTIONS, SECTIONS, SWEEP_KEYS, TARGET_SECTIONS, is_key, unknown_key
from lm.config.precedence import Resolved, Setting, displaced_by, latest
from lm.config.sweep import RunSpec
from lm.console import Remarks
from lm.errors import UserError
from lm.keys import is_option_of, owner, within
from lm.plugins.decorators import BUILT_IN_SCHEDULES
from lm.schema import Config

TOKENIZER_KEYS = "tokenizer.type", "tokenizer.vocab_size", "tokenizer.path"
REMOVABLE = *SECTIONS, *OPEN_SECTIONS, *SWEEP_KEYS, "ablation"


def unused_keys(config: Config) -> dict[str, str]:
    """The keys that this config makes no use of, each with the reason."""
    model = config.model
    optim = config.optim
    unused: dict[str, str] = {}
    if not model.ple:
        unused |= dict.fromkeys(["model.d_ple", "model.ple_source"], "model.ple is false")
    if not model.rotary:
        unused["model.rope_base"] = f"the {model.arch} family has no rotary positions"
    if model.arch == "gemma":
        unused["model.qk_norm"] = "the gemma family always normalises queries and keys"
    if optim.name == "adamw":
        unused |= dict.fromkeys(["optim.momentum", "optim.adamw_lr_ratio"], "the optimizer is AdamW, and not Muon")
    if optim.schedule != "wsd":
        unused["optim.decay_fraction"] = f"optim.schedule is {optim.schedule}"
    if optim.schedule not in BUILT_IN_SCHEDULES:
        unused["optim.final_lr_ratio"] = f"optim.schedule is {optim.schedule}"
    if optim.schedule == "wsd" and not optim.decay_fraction:
        unused["optim.final_lr_ratio"] = "optim.decay_fraction is 0"
    if config.data.val_path is not None:
        unused |= dict.fromkeys(["data.split", "data.val_fraction"], "data.val_path gives the validation text")
    if config.train.init_from:
        unused |= dict.fromkeys(TOKENIZER_KEYS, "the model of train.init_from keeps its own tokenizer")
    elif config.tokenizer.path:
        unused |= dict.fromkeys(TOKENIZER_KEYS[:2], "tokenizer.path gives the tokenizer")
    return unused


def check_idle(request: Request, runs: list[RunSpec], swept: list[str], defaults: Resolved, conf: Conf) -> None:
    remarks = conf.remarks
    _replaced_arms(request, remarks)
    _options_without_owner(runs, remarks)
    _removals(request, defaults, conf)
    _switches_in_arms(request, runs, remarks)
    _empty_choices(request, runs, remarks)
    _unused_keys(runs, swept, remarks)


def _entries(run: RunSpec) -> set[str]:
    """The ideas, callbacks and loggers that a run has, such as "ideas.NAME"."""
    return {f"{section}.{name}" for section in ("ideas", *TARGET_SECTIONS) for name in getattr(run.config, section)}


def _names(arm: list[Setting], key: str) -> bool:
    """An option names its idea too."""
    return any(s.key == key or (is_option_of(s.key, "ideas") and owner(s.key) == key) for s in arm if not s.removes)


def _replaced_arms(request: Request, remarks: Remarks) -> None:
    for setting in request.command_line:
        keys = [setting.key, owner(setting.key)] if is_option_of(setting.key, "ideas") else [setting.key]
        for key in keys:
            if beaten := [name for name, arm in request.arms.items() if _names(arm, key)]:
                remarks.warn(
                    f"The command line replaces {key} in the arms {', '.join(beaten)}: their names may mislead."
                )


def _options_without_owner(runs: list[RunSpec], remarks: Remarks) -> None:
    """An option needs its schedule, idea, callback or logger in at least one run."""
    present = set().union(*map(_entries, runs))
    used = {f"{OPTIMIZER_OPTIONS}.{name}" for run in runs for name in run.config.optim.options}
    for run in runs:
        for key, source in run.sources.items():
            if within(key, OPTIMIZER_OPTIONS) and key not in used and not source.complete:
                name = key.replace(OPTIMIZER_OPTIONS, "optim")
                remarks.warn(f"{name}{source.where} does nothing, since no job uses its schedule.")
            if not is_option_of(key, "ideas", *TARGET_SECTIONS) or owner(key) in present:
                continue
            section = key.split(".")[0]
            if section == "ideas":
                if not (source.complete or source.is_default):
                    remarks.warn(f"{key}{source.where} does nothing, since {owner(key)} is off in every job.")
            elif section in run.sources and run.sources[section].rank > source.rank:
                remarks.warn(f"{key}{source.where} does nothing, since {section}= has left {owner(key)} out.")
            else:
                raise UserError(
                    f"{owner(key)}{source.where} has no _target_. Write {owner(key)}._target_=package.module.Class, "
                    f"or choose a ready one with {section}=NAME."
                )


def _removals(request: Request, defaults: Resolved, conf: Conf) -> None:
    in_files = [s for settings in (*request.experiments.values(), *request.arms.values()) for s in settings]
    earlier = defaults | {setting.key: setting for setting in in_files}
    for setting in request.command_line:
        if not setting.removes:
            earlier[setting.key] = setting
        elif not (is_key(setting.key) or conf.is_group(setting.key) or setting.key in REMOVABLE):
            raise unknown_key(setting.key)
        elif setting.key != "ablation" and not displaced_by(setting, earlier):
            conf.remarks.warn(f"~{setting.key} does nothing: it is not set, or is at its default already.")


def _switches_in_arms(request: Request, runs: list[RunSpec], remarks: Remarks) -> None:
    """An option that is set outside the arms turns its idea on in the baseline too."""
    everywhere = set.intersection(*map(_entries, runs))
    for idea in sorted(entry for entry in everywhere if within(entry, "ideas")):
        is_switched = any(latest(arm, idea) for arm in request.arms.values())
        if is_switched and not all(_names(arm, idea) for arm in request.arms.values()):
            remarks.warn(f"{idea} is on in every arm, also where it is not named. Give those arms {idea}=false.")


def _empty_choices(request: Request, runs: list[RunSpec], remarks: Remarks) -> None:
    for section in TARGET_SECTIONS:
        choice = latest(request.command_line, section)
        left = list(getattr(runs[0].config, section))
        if choice and not choice.swept and section not in runs[0].choices and left:
            remarks.note(f"{section}.{left[0]} is no option of the group, so it stays. '~{section}' removes them all.")


def _unused_keys(runs: list[RunSpec], swept: list[str], remarks: Remarks) -> None:
    """An axis is for the planner to refuse, which also knows what the text makes of it."""
    unused = [unused_keys(run.config) for run in runs]
    for key in sorted(set(unused[0]).intersection(*unused).difference(swept)):
        for run in runs:
            if not run.gives(key) or run.sources[key].complete:
                continue
            problem = f"{key}{run.sources[key].where} does nothing, since {unused[0][key]}."
            if key not in TOKENIZER_KEYS:
                remarks.warn(problem)
            elif not _describes_the_tokenizer(run, key.removeprefix("tokenizer.")):
                raise UserError(f"{problem} Leave the key out ('~{key}' removes a file's).")


def _describes_the_tokenizer(run: RunSpec, name: str) -> bool:
    value = getattr(run.config.tokenizer, name)
    init_from = run.config.train.init_from
    return value is None or (init_from is not None and has_own_value(init_from, name, value))
