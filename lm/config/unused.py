"""Keys that other settings leave without any effect."""

from lm.config.schema import Config

TOKENIZER_KEYS = "tokenizer.type", "tokenizer.vocab_size", "tokenizer.path"


def unused_keys(config: Config) -> dict[str, str]:
    """Each with the reason."""
    model, optim = config.model, config.optim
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
    elif not optim.decay_fraction:
        unused["optim.final_lr_ratio"] = "optim.decay_fraction is 0"
    if config.data.val_path is not None:
        unused |= dict.fromkeys(["data.split", "data.val_fraction"], "data.val_path gives the validation text")
    if config.train.init_from:
        unused |= dict.fromkeys(TOKENIZER_KEYS, "the model of train.init_from keeps its own tokenizer")
    elif config.tokenizer.path:
        unused |= dict.fromkeys(TOKENIZER_KEYS[:2], "tokenizer.path gives the tokenizer")
    return unused
