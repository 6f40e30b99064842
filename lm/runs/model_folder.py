"""The model folder: weights, settings and tokenizer, complete in itself. It holds no code.

A run's checkpoints/ has the same settings and tokenizer, so a checkpoint opens as a model too.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lm.data.tokenizer import Tokenizer, load_tokenizer
from lm.errors import UserError
from lm.files import atomic, read_json, user_path, write_json
from lm.model.config import ModelConfig
from lm.model.init import model_with
from lm.model.transformer import Transformer
from lm.runs.checkpoint import load_checkpoint
from lm.runs.folder import RunFolder

FORMAT_VERSION = 1


def describe_model(folder: Path, model: Transformer, tokenizer: Tokenizer, provenance: dict[str, Any]) -> None:
    """Write all but the weights. `provenance` says where those came from, for people to read."""
    settings = {"model": asdict(model.config.explicit()), "vocab_size": model.vocab_size, "tokenizer": tokenizer.kind}
    write_json(folder / "config.json", settings | {"provenance": provenance}, FORMAT_VERSION)
    tokenizer.save(folder)


def save_model(folder: Path, model: Transformer, tokenizer: Tokenizer, provenance: dict[str, Any]) -> None:
    """Replace `folder`."""
    weights = {name: weight.detach().cpu().contiguous() for name, weight in model.state_dict().items()}
    with atomic(folder) as draft:
        describe_model(draft, model, tokenizer, provenance)
        (draft / "model.safetensors").write_bytes(safetensors.torch.save(weights))


@dataclass(frozen=True)
class StoredModel:
    weights: Path  # model.safetensors, or a checkpoint
    config: ModelConfig
    vocab_size: int
    tokenizer_kind: str
    provenance: dict[str, Any]

    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.weights.parent, self.tokenizer_kind)
        if tokenizer.vocab_size != self.vocab_size:
            raise UserError(f"The tokenizer in {self.weights.parent} is not that of its model. Restore that one.")
        return tokenizer

    def load(self, device: str = "cpu") -> tuple[Transformer, Tokenizer]:
        try:
            torch.zeros(1, device=device)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise UserError(f"There is no device '{device}' here. Use cpu, or cuda or mps if you have one.") from error
        tokenizer, path = self.tokenizer(), self.weights
        try:
            weights = load_checkpoint(path)["model"] if path.suffix == ".ckpt" else safetensors.torch.load_file(path)
            model = model_with(weights, self.config, self.vocab_size, tokenizer.eod_id)
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise UserError(f"{path} is missing, damaged or another model's. Restore it from a copy.") from error
        return model.to(device).eval(), tokenizer


def find_model(path: str | Path) -> StoredModel:
    """From a run, a model folder or a run's checkpoint."""
    path = user_path(path)
    run = RunFolder(path)
    for weights in [path] if path.suffix == ".ckpt" else [folder / "model.safetensors" for folder in (run.model, path)]:
        if weights.with_name("config.json").is_file():
            return _read_settings(weights)
    if run.exists():
        meanwhile = f", or use {run.checkpoint('last')}" if run.checkpoint("last").exists() else ""
        raise UserError(f"{path} has no model yet: the run is {run.status()}. Repeat its command{meanwhile}.")
    inside = sorted(path.glob("*/model/config.json"), key=lambda file: file.stat().st_mtime)
    hint = f"Choose one of the runs in it, such as {inside[-1].parents[1]}" if inside else "Check the path."
    raise UserError(f"{path} is not a run or a model folder. {hint}")


def _read_settings(weights: Path) -> StoredModel:
    path = weights.with_name("config.json")
    settings = read_json(path, FORMAT_VERSION)
    try:
        config = ModelConfig(**settings["model"])
        return StoredModel(weights, config, settings["vocab_size"], settings["tokenizer"], settings["provenance"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or from a newer lm ({error}). Restore it, or upgrade lm.") from error
