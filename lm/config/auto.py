"""The settings that lm fits to a run's text and budget, through `model=auto` and `${by_passes:...}` rules."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from lm.config.settings import Resolved, Setting
from lm.config.starting_model import LONGEST_CONTEXT, bytes_per_token, find_start, parameters_of
from lm.data.corpus import text_bytes
from lm.data.split import MOST_BYTES, USUAL_SHARE
from lm.errors import UserError
from lm.keys import AUTO, owner, within
from lm.schema import Config, HardwareConfig, Settings, TrainConfig, overridden, settings_of

SHAPES = (1, 64), (2, 64), (2, 96), (3, 96), (3, 128), (4, 192), (6, 256), (6, 384), (8, 512), (12, 768)
# These map a threshold to the value that holds from there on.
VOCABULARIES = {0: 1024, 50_000: 2048, 400_000: 4096, 4_000_000: 8192, 60_000_000: 16384}  # by bytes of text
CONTEXTS = {0: 64, 192: 128, 384: 256}  # by the model's width
MEMORIES = {0: 2048, 30: 4096, 240: 8192}  # by seconds of training, since a longer memory is slower to score
BYTES_PER_TOKEN = 4
TOKENS_PER_WEIGHT = 20  # A shape is chosen only if the budget gives it this many tokens.
REPEATED_TOKENS_PER_WEIGHT = 7  # This many are enough if they make at least SOME_PASSES.
WEIGHTS_PER_TOKEN = 3  # A model has at most this many for each token of the text.
FEW_PASSES = 2
SOME_PASSES = 3.5
PASSES_PER_MEMBER = 13
MOST_PASSES = 20
MOST_MEMBERS = 4
DECAY_PER_PASS = 100  # The weight decay is this number divided by the steps of one pass.
MOST_DECAY = 1.2

# These are for a model that has been trained before.
LARGE_MODEL = 30e6  # From this many parameters on, a backward pass and a validation are expensive.
LORA_RANK = 16
WEIGHTS_PER_NEW_TOKEN = 25  # If a large model has at most this many weights for each token, all of them train.
FEWEST_TOKENS = 2048  # If the budget allows fewer tokens, the model stays frozen.
MEMORY_PER_WEIGHT = {"full": 32, "lora": 14}  # in bytes, with the activations
MOST_FURTHER_PASSES = 4
VALIDATION_FLOPS = 2e12  # on a CPU
FEWEST_VALIDATION_TOKENS = 6000

# These rough speeds only pick the shape, and the steps are timed afterwards. The speeds of GPUs are guesses.
FLOPS_PER_SECOND = {"cpu": 4.5e10, "mps": 1e12, "gpu": 2e13}
OTHER_WORK = 2.5e5  # The overhead of each token takes as long as this many FLOPs.
MOST_USEFUL_CORES = 8


@dataclass(frozen=True)
class Recipe:
    """What model=auto has chosen for the keys that the user did not set."""

    values: Settings
    heading: str
    is_largest: bool  # No budget would buy a larger model for this text.
    most_passes: int


def choose(config: Config, given_keys: Collection[str]) -> Recipe:
    """Choose values for the other keys that suit the `given_keys`, whose values are in `config`."""
    from lm.ops.devices import best_device  # it needs torch

    device = best_device() if config.hardware.device == AUTO else config.hardware.device
    given = {key: value for key, value in settings_of(config).items() if key in given_keys}
    size = text_bytes(config.data)
    start = find_start(config.train.init_from) if config.train.init_from else None
    whole = size / (bytes_per_token(start, config.data) if start else BYTES_PER_TOKEN)
    text_tokens = min(whole, config.data.max_tokens or math.inf, config.data.thin_to or math.inf)
    if start:
        parameters = parameters_of(start)
        values, flops = _for_trained_model(config, given, device, text_tokens, parameters)
        if not start.ideas:  # Ideas cannot be added to a model that already has some.
            values |= {"ideas.counts": True, "ideas.recent": True}
        # Less text than usual is held out if scoring it would take longer than a short run.
        share = max(VALIDATION_FLOPS / (2 * parameters), FEWEST_VALIDATION_TOKENS) / whole
        if device == "cpu" and not config.data.val_path and share < min(USUAL_SHARE, MOST_BYTES / size):
            values["data.val_fraction"] = float(f"{share:.2g}")
        limits = True, MOST_FURTHER_PASSES
    else:
        values, flops = _for_new_model(config, given, device, text_tokens)
        limits = values["model.members"] == MOST_MEMBERS, MOST_PASSES
    switched_off = set(given_keys) - given.keys()  # An option of such an idea would turn it on again.
    values = {key: value for key, value in values.items() if key not in given_keys and owner(key) not in switched_off}
    if config.train.minutes and "train.minutes" not in given_keys and config.hardware.ranks > 1:
        # Steps cannot be timed on several devices, so the default minutes become roughly as many FLOPs.
        values |= {"train.minutes": None, "train.flops": float(f"{flops:.2g}")}
    untested = "" if device == "cpu" else ", by rules that have not been tried on a GPU"
    heading = f"model=auto chose these settings for {size:,} bytes of text{untested}."
    if "data.val_fraction" in values:
        heading += " A large model is slow to score on a CPU, so less text than usual is held out."
    return Recipe(values, heading, *limits)


def prior_tokens_per_second(hardware: HardwareConfig, device: str, flops_per_token: float) -> float:
    """A guess at the speed of training, before any step has been timed."""
    from lm.ops.devices import usable_cores

    cores = min(hardware.threads or usable_cores(), MOST_USEFUL_CORES) if device == "cpu" else 1
    return FLOPS_PER_SECOND[device] * cores**0.7 * hardware.ranks / (flops_per_token + OTHER_WORK)


def budget_in_tokens(
    train: TrainConfig, per_step: int, per_pass: float, per_second: float, flops_per_token: int, parameters: int
) -> float:
    """Return how many tokens the budget allows. `per_step`, `per_pass` and `per_second` are numbers of tokens."""
    if train.minutes:
        return 60 * train.minutes * per_second
    if train.flops:
        return train.flops / flops_per_token
    if train.tokens_per_parameter:
        return train.tokens_per_parameter * parameters
    return train.tokens or (train.epochs or 0) * per_pass or (train.steps or 0) * per_step


def round_up(value: int, *factors: int | None) -> int:
    """Round up to a multiple of the product of those factors that are set."""
    multiple = math.prod(filter(None, factors))
    return math.ceil(value / multiple) * multiple


def _from_table(table: dict[int, int], amount: float) -> int:
    """The value of the highest threshold that the amount reaches."""
    return max(value for least, value in table.items() if amount >= least)


def _for_new_model(config: Config, given: Settings, device: str, text_tokens: float) -> tuple[Settings, float]:
    """Choose the largest shape that the text and the budget can train. Return its settings, and the budget's FLOPs."""
    train = config.train
    has_a_cost = train.minutes or train.flops  # Under such a budget, a smaller model gets more tokens.
    vocabulary = given.get("tokenizer.vocab_size", _from_table(VOCABULARIES, text_tokens * BYTES_PER_TOKEN))
    sampled = min(vocabulary // 8, 1024) if vocabulary >= 4096 and device == "cpu" else None
    given_heads = given.get("model.n_heads") or given.get("model.n_kv_heads")
    tried = 0  # This counts the shapes that are small enough for the text.
    for layers, width in reversed(SHAPES):
        layers = given.get("model.n_layers", layers)
        width = given.get("model.d_model", round_up(width, 2, given_heads))
        context = given.get("model.context", _from_table(CONTEXTS, width))
        weights = 10 * layers * width**2
        head = width * (sampled or vocabulary)
        attention = 2 * layers * context * width
        flops_per_token = 6 * (weights + head + attention) * config.model.members
        speed = prior_tokens_per_second(config.hardware, device, flops_per_token)
        parameters = weights + vocabulary * width
        tokens = budget_in_tokens(train, train.batch_size * context, text_tokens, speed, flops_per_token, parameters)
        passes = tokens / text_tokens
        if weights <= WEIGHTS_PER_TOKEN * text_tokens:
            tried += 1
            repeats = has_a_cost and passes >= SOME_PASSES
            if tokens >= (REPEATED_TOKENS_PER_WEIGHT if repeats else TOKENS_PER_WEIGHT) * weights:
                break

    # If the text allows no larger shape, the rest of the budget goes into an ensemble.
    members = min(MOST_MEMBERS, max(1, int(passes / PASSES_PER_MEMBER))) if tried <= 1 and has_a_cost else 1
    passes = min(passes / members, MOST_PASSES)
    is_fresh = passes < FEW_PASSES
    seconds = passes * members * text_tokens / speed
    batch_size = _batch_size(config, given, context, passes * text_tokens, text_tokens, 512)
    decay = DECAY_PER_PASS * batch_size * context / text_tokens
    group = config.model.n_kv_heads or 1
    heads = range(group, max(2, width // 64) + 1, group)  # A head needs an even size, of about 64.
    values = {
        "model.n_layers": layers,
        "model.d_model": width,
        "model.n_heads": max((count for count in heads if width % (2 * count) == 0), default=group),
        "model.d_ff": 2 * width,
        "model.context": context,
        "model.memory": _from_table(MEMORIES, seconds) if config.model.rotary else None,
        "model.members": members,
        "model.qk_norm": width >= 256,
        "model.dropout": 0.0 if is_fresh else "${by_passes:0@4,0.1@16}",
        "ideas.bigram_rows": is_fresh,
        "ideas.untied_head": is_fresh,
        **({"ideas.bigram_rows.dropout": "${by_passes:0@1,0.5@2,0.8@4}"} if is_fresh else {}),
        "tokenizer.vocab_size": vocabulary,
        "loss.sampled_tokens": sampled,
        "optim.weight_decay": float(f"{min(decay, MOST_DECAY):.2g}"),
        "train.batch_size": batch_size,
    }
    return values | _economies(device, seconds), tokens * flops_per_token


def _for_trained_model(
    config: Config, given: Settings, device: str, text_tokens: float, parameters: int
) -> tuple[Settings, float]:
    """Choose how to go on training the model of train.init_from. Return the settings, and the budget's FLOPs."""
    from lm.ops.devices import memory_limit

    train = config.train
    context = config.model.context
    # A published model trains on short windows, to save time and memory, and still reads long ones afterwards.
    longest = None if config.model.arch == "gpt2" else config.model.pretrained_context
    if longest and "model.context" not in given:
        context = min(longest, 256 if device == "cpu" else 1024)
    is_large = parameters >= LARGE_MODEL
    flops_per_token = (4 if is_large else 6) * parameters
    speed = prior_tokens_per_second(config.hardware, device, flops_per_token)
    allowed = budget_in_tokens(train, train.batch_size * context, text_tokens, speed, flops_per_token, parameters)
    tokens = min(allowed, MOST_FURTHER_PASSES * text_tokens)

    # The choice is between full training, LoRA, and a frozen model for which only the n-gram mixture is fitted.
    values: Settings = {}
    if "train.lora" not in given and not train.frozen:
        room = memory_limit(device == "gpu") / parameters
        has_much_text = WEIGHTS_PER_NEW_TOKEN * min(tokens, text_tokens) >= parameters
        cannot_train = room < MEMORY_PER_WEIGHT["lora"] or ((train.minutes or train.flops) and allowed < FEWEST_TOKENS)
        if not is_large or (has_much_text and room >= MEMORY_PER_WEIGHT["full"]):
            values["train.lora"] = None
        elif cannot_train and "train.frozen" not in given:
            values["train.frozen"] = True
        else:
            values["train.lora"] = LORA_RANK
    values["model.context"] = context
    if longest:
        values["model.memory"] = min(longest, LONGEST_CONTEXT)
    values["train.batch_size"] = _batch_size(config, given, context, tokens, text_tokens, 256)
    if is_large:
        values |= _economies(device, tokens / speed) | {"train.micro_batch_size": 1 if device == "cpu" else None}
    return values, allowed * flops_per_token


def _batch_size(config: Config, given: Settings, context: int, tokens: float, text_tokens: float, fewest: int) -> int:
    """A step grows with the square root of the run's `tokens`, and has at least the `fewest` tokens."""
    if config.train.steps or "train.batch_size" in given:
        return config.train.batch_size
    per_step = min(1.4 * math.sqrt(tokens), text_tokens / 50)
    rows = 2 ** round(math.log2(max(per_step, fewest, context) / context))
    return round_up(rows, config.hardware.ranks)


def _economies(device: str, seconds: float) -> Settings:
    """A short run saves the time of compiling, and of validations before its end."""
    return {
        "train.eval_every": 1_000_000 if seconds < 900 else None,
        **({"hardware.compile": False} if device == "cpu" and seconds < 1800 else {}),
    }


OPENING = "${by_passes:"
NUMBER = r"\d*\.?\d+(?:e-?\d+)?"
POINT = rf"({NUMBER})@({NUMBER})"


class Rule:
    """A `${by_passes:...}` value. It interpolates linearly over the logarithm of the number of passes."""

    def __init__(self, setting: Setting) -> None:
        if setting.swept:
            raise UserError(f"A by_passes rule cannot be a level of a sweep. Set {setting.key} in ablation.arms.")
        self.text = setting.value.replace(" ", "")
        points = np.array(re.findall(POINT, self.text), float).reshape(-1, 2)
        self.values, self.passes = points.T.tolist()
        is_listed = re.fullmatch(rf"{re.escape(OPENING)}{POINT}(,{POINT})*\}}", self.text)
        if not is_listed or min(np.diff(self.passes, prepend=0)) <= 0:
            raise UserError(
                f"{setting.key}={setting.value}{setting.source.where} is not valid: list VALUE@PASSES pairs with the "
                "passes rising, as in ${by_passes:0@1,0.15@4}."
            )

    def at(self, passes: float) -> float:
        """Outside the listed passes, the value is that of the nearest point."""
        value = float(np.interp(math.log(passes), np.log(self.passes), self.values))
        return value if value in self.values else float(f"{value:.2g}")


Rules = dict[str, Rule]  # by key


def take_rules(resolved: Resolved) -> tuple[Resolved, Rules]:
    """Take the rules out of the settings. Until the run's length is known, each key has its rule's first value."""
    rules = {key: Rule(setting) for key, setting in resolved.items() if str(setting.value).startswith(OPENING)}
    for setting in resolved.values():
        for key in rules:
            if re.search(rf"(?<!\\)\$\{{{re.escape(key)}\}}", str(setting.value)):
                raise UserError(
                    f"{setting.key} refers to {key}, which has a by_passes rule. Make one of them a number."
                )
    return resolved | {key: Setting(key, rule.values[:1], resolved[key].source) for key, rule in rules.items()}, rules


def rules_in_force(rules: Rules, config: Config) -> Rules:
    """Check the rules, and leave out those of ideas that are off."""
    settings = settings_of(config)
    rules = {key: rule for key, rule in rules.items() if key in settings}
    for key, rule in rules.items():
        if key == "optim.lr" or not (within(key, "model", "optim", "loss", "ideas") and type(settings[key]) is float):
            raise UserError(
                f"{key} cannot have a by_passes rule. Rules are for fractions such as model.dropout, "
                "optim.weight_decay or an idea's option. Give it a plain value."
            )
        for value in rule.values:
            overridden(config, {key: value})  # This refuses a value that the key cannot have.
    return rules
