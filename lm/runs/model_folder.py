"""The model folder: weights, settings and tokenizer, complete in itself. It holds no code."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lm.data.tokenizer import Tokenizer, load_tokenizer
from lm.errors import UserError
from lm.files import atomic, read_json, write_json
from lm.model.config import ModelConfig
from lm.model.init import model_with
from lm.model.transformer import Transformer
from lm.runs.folder import RunFolder

FORMAT_VERSION = 1


def save_model(folder: Path, model: Transformer, tokenizer: Tokenizer, provenance: dict[str, Any]) -> None:
    """Replace `folder`. `provenance` says where the weights came from, for people to read."""
    weights = {name: weight.detach().cpu().contiguous() for name, weight in model.state_dict().items()}
    settings = {
        "model": asdict(model.config.explicit()),
        "vocab_size": model.vocab_size,
        "tokenizer": tokenizer.kind,
        "provenance": provenance,
    }
    with atomic(folder) as draft:
        write_json(draft / "config.json", settings, FORMAT_VERSION)
        (draft / "model.safetensors").write_bytes(safetensors.torch.save(weights))
        tokenizer.save(draft)


def find_model(path: str | Path) -> Path:
    """The model folder that `path` is, or that the run at `path` holds."""
    path = Path(path).expanduser()
    run = RunFolder(path)
    for folder in run.model, path:
        if (folder / "config.json").is_file():
            return folder
    if run.exists():
        raise UserError(f"{path} has no model yet: the run is {run.status()}. Repeat its command to finish it.")
    inside = sorted(path.glob("*/model/config.json"), key=lambda file: file.stat().st_mtime)
    hint = f"Choose one of the runs in it, such as {inside[-1].parents[1]}" if inside else "Check the path."
    raise UserError(f"{path} is not a run or a model folder. {hint}")


def read_settings(folder: Path) -> dict[str, Any]:
    """config.json, with "model" as a ModelConfig."""
    path = folder / "config.json"
    settings = read_json(path, FORMAT_VERSION)
    try:
        stored = {key: settings[key] for key in ("vocab_size", "tokenizer", "provenance")}
        return {"model": ModelConfig(**settings["model"]), **stored}
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or from a newer lm ({error}). Restore it, or upgrade lm.") from error


def load_model(folder: Path, device: str = "cpu") -> tuple[Transformer, Tokenizer]:
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UserError(f"There is no device '{device}' here. Use cpu, or cuda or mps where there is one.") from error
    settings = read_settings(folder)
    tokenizer = load_tokenizer(folder, settings["tokenizer"])
    if tokenizer.vocab_size != settings["vocab_size"]:
        raise UserError(f"The tokenizer in {folder} is not the one its model was trained with. Restore that one.")
    path = folder / "model.safetensors"
    try:
        model = model_with(safetensors.torch.load_file(path), settings["model"], tokenizer.vocab_size, tokenizer.eod_id)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing, damaged or not this model's. Restore it from a copy. ({error})") from error
    return model.to(device).eval(), tokenizer
