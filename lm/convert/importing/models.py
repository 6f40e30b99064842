"""Tells what kind of model a source holds, reads it, checks it and saves it as a model folder."""

import json
import shlex
from pathlib import Path
from typing import Any

from lm import __version__
from lm.console import say_aside
from lm.convert.importing.hub import HUB_NAME, download_settings, download_weights, is_hub_name
from lm.convert.importing.published import read_model, read_settings
from lm.convert.importing.tokenizer import read_published_tokenizer
from lm.convert.importing.weights import Imported, read_checkpoint, read_safetensors
from lm.data.cache import DOWNLOADS, cached, digest
from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.own import read_tokenizer
from lm.errors import UserError
from lm.files import new_folder, user_path
from lm.model.init import model_with, parameter_count, weightless_model
from lm.model.transformer import Transformer
from lm.privacy import HUB
from lm.storage.model_folder import save_model


def fetch(source: str) -> None:
    """Import hf://OWNER/NAME into the cache, unless it is there. Any other source is left alone."""

    def build(folder: Path) -> None:
        say_aside(f"Importing {source} into the cache.")
        _import(source, None, folder, chat_template=True)

    if source.startswith(HUB):
        cached(DOWNLOADS, digest(source), build, source)


def import_model(source: str, tokenizer_file: Path | None, out: Path, chat_template: bool = True) -> str:
    """Write the model folder `out`, and return a note on how to use it."""
    with new_folder(out) as draft:
        model, tokenizer = _import(source, tokenizer_file, draft, chat_template)
    mode = " --chat" if tokenizer.roles else ""
    return f"Wrote {out}: {parameter_count(model):,} parameters. Try: lm generate {shlex.quote(str(out))}{mode}"


def _import(source: str, tokenizer_file: Path | None, out: Path, chat_template: bool) -> tuple[Transformer, Tokenizer]:
    name = source.removeprefix(HUB)
    # Only a local model needs --tokenizer, so with it a missing source is a mistyped path.
    from_hub = HUB_NAME.fullmatch(name) and (name != source or (tokenizer_file is None and is_hub_name(source)))
    path = download_settings(name) if from_hub else user_path(source)
    if not path.exists():
        raise UserError(
            f"{source} does not exist. Check the path, or name a model on the hub in full, "
            "as in hf://openai-community/gpt2."
        )
    tokenizer = read_tokenizer(tokenizer_file) if tokenizer_file else None
    folder = path.parent if path.suffix == ".safetensors" else path
    config = _read_config(folder) if folder.is_dir() else {}
    if from_hub or ("model_type" in config and not ("block_size" in config or {"context", "d_model"} <= config.keys())):
        settings, shape = read_settings(folder)
        rows = settings.get_text_config().vocab_size
        tokenizer = tokenizer or read_published_tokenizer(folder, rows, chat_template, settings.model_type == "gpt2")
        _require_rows(source, rows, tokenizer)
        if from_hub:
            download_weights(name, folder)
        model = read_model(folder, settings, shape, tokenizer.eod_id)
    else:
        weights_file = path / "model.safetensors" if path.is_dir() else path
        imported = read_safetensors(weights_file, config) if folder.is_dir() else read_checkpoint(path)
        if tokenizer is None:
            raise UserError(f"{path} needs the SentencePiece model that it was trained with. Add --tokenizer FILE.")
        model = _assemble(imported, tokenizer, source)
    for key, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise UserError(f"{source} has NaN or infinite values in {key}. Import an earlier checkpoint.")
    # The name without its path: a model folder gets passed on.
    origin = {"imported_from": name, "revision": path.name} if from_hub else {"imported_from": path.absolute().name}
    save_model(out, model, tokenizer, origin | {"lm_version": __version__})
    return model, tokenizer


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if (folder / "model" / path.name).is_file():
        raise UserError(f"{folder} is a run of lm, and needs no import. Use it as it is.")
    if not path.is_file():
        raise UserError(f"{folder} has no config.json. Give a checkpoint file, or a folder that holds a model.")
    try:
        config = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Get it again.") from error
    if "format_version" in config and "provenance" in config:
        raise UserError(f"{folder} is a model folder of lm, and needs no import. Use it as it is.")
    return config


def _require_rows(source: str, rows: int, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size != rows:
        raise UserError(
            f"{source} has a vocabulary of {rows!r} tokens, and the tokenizer has {tokenizer.vocab_size}. "
            "Use the tokenizer that the model was trained with."
        )


def _assemble(imported: Imported, tokenizer: Tokenizer, source: str) -> Transformer:
    weights, config, vocab_size = imported
    _require_rows(source, vocab_size, tokenizer)
    wanted = {name: list(weight.shape) for name, weight in weightless_model(config, vocab_size).state_dict().items()}
    weights = {name: weight.float() for name, weight in weights.items()}
    found = {name: list(weight.shape) for name, weight in weights.items()}
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise UserError(
                f"The weights of {source} do not fit its config: {name} is {found.get(name, 'missing')} "
                f"and should be {wanted.get(name, 'absent')}. Check that both come from the same model."
            )
    return model_with(weights, config, vocab_size, tokenizer.eod_id)
