"""Tells what kind of model a source holds, reads it, checks it and saves it as a model folder."""

import json
import shlex
from pathlib import Path
from typing import Any

from lm import __version__
from lm.console import say_aside
from lm.convert.importing.hub import HUB_NAME, SMALL_FILES, download, download_weights, explained, is_hub_name
from lm.convert.importing.published import read_model, read_settings
from lm.convert.importing.tokenizer import read_published_tokenizer
from lm.convert.importing.weights import read_original
from lm.data.cache import DOWNLOADS, cached, digest
from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.own import read_tokenizer
from lm.errors import UserError
from lm.files import new_folder, user_path
from lm.model.init import parameter_count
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
    # The weights come later, since they may be huge and are of no use if the model is refused.
    path = download(name, SMALL_FILES) if from_hub else user_path(source)
    if not path.exists():
        raise UserError(
            f"{source} does not exist. Check the path, or name a model on the hub in full, "
            "as in hf://openai-community/gpt2."
        )
    tokenizer = read_tokenizer(tokenizer_file) if tokenizer_file else None
    if path.is_dir():
        path /= "model.safetensors"
    folder = path.parent
    config = _read_config(folder) if path.suffix == ".safetensors" else {}
    if from_hub or ("model_type" in config and not ("block_size" in config or {"context", "d_model"} <= config.keys())):
        settings, shape = read_settings(folder)
        rows = settings.get_text_config().vocab_size
        tokenizer = tokenizer or read_published_tokenizer(folder, rows, chat_template, settings.model_type == "gpt2")
        _require_rows(source, rows, tokenizer)
        if from_hub:
            download_weights(name, folder)
        model = read_model(folder, settings, shape)
    else:
        model, weights = read_original(path, config)
        if tokenizer is None:
            raise UserError(f"{source} needs the SentencePiece model that it was trained with. Add --tokenizer FILE.")
        _require_rows(source, model.vocab_size, tokenizer)
        try:
            model.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise UserError(
                f"The weights of {source} do not fit its config. Check that both come from the same model. "
                f"({str(error).splitlines()[1].strip():.200})"
            ) from error
    for key, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise UserError(f"{source} has NaN or infinite values in {key}. Import an earlier checkpoint.")
    # The name without its path: a model folder gets passed on.
    origin = (
        {"imported_from": name, "revision": folder.name} if from_hub else {"imported_from": Path(name).resolve().name}
    )
    save_model(out, model, tokenizer, origin | {"lm_version": __version__})
    return model, tokenizer


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if (folder / "model" / path.name).is_file():
        raise UserError(f"{folder} is a run of lm, and needs no import. Use it as it is.")
    with explained(f"{path} is damaged or missing. Get it again, or give a checkpoint file."):
        config = dict(json.loads(path.read_bytes()))
    if "format_version" in config and "provenance" in config:
        raise UserError(f"{folder} is a model folder of lm, and needs no import. Use it as it is.")
    return config


def _require_rows(source: str, rows: int, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size != rows:
        raise UserError(
            f"{source} has a vocabulary of {rows!r} tokens, and the tokenizer has {tokenizer.vocab_size}. "
            "Use the tokenizer that the model was trained with."
        )
