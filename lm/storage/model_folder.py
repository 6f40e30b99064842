"""The model folder: weights, settings and tokenizer. It names its ideas, whose code only a run keeps."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import Field, PlainValidator
from torch import Tensor
from typing_extensions import TypedDict  # Before Python 3.12, pydantic needs this one.

from lm.console import warn
from lm.data.cache import hub_entry
from lm.data.speakers import Speakers
from lm.data.tokenizers.base import role_of
from lm.data.tokenizers.own import Tokenizer, load_tokenizer
from lm.errors import UserError
from lm.files import atomic, file_digest, read_json, write_json, write_text
from lm.ideas.chosen import NO_IDEAS, Choice, Ideas
from lm.ideas.examine import suits_the_cache
from lm.model.config import ModelConfig
from lm.model.init import fresh_model, weightless_model
from lm.model.lora import add_adapters, merge_adapters
from lm.model.transformer import Transformer
from lm.plugins.catalog import Catalog, Definition, built_in_idea
from lm.plugins.loading import files_read
from lm.privacy import HUB
from lm.storage.checkpoint import load_checkpoint
from lm.storage.folder import RunFolder
from lm.storage.listing import one_run
from lm.storage.records import validated


class StoredIdea(TypedDict):
    """An idea, as a model folder names it."""

    options: dict[str, Any]
    built_in: bool
    fingerprint: str
    plugin: str  # It is the file's name alone, since a model folder gets passed on.


Stored = Mapping[str, StoredIdea]


def keep_copies(run: RunFolder, definitions: Iterable[Definition]) -> list[str]:
    """Copy the user's code into the run, and return its `plugins`. Code that had no file is named by its copy."""
    written: dict[Path, str] = {}
    plugins = []
    for number, (code, plugin) in enumerate({own.code: own.plugin for own in definitions if not own.built_in}.items()):
        texts = {module.relative_path: module.text for module in (code.main, *code.helpers)}
        clashes = any(written.get(run.plugins / path, text) != text for path, text in texts.items())
        folder = run.plugins / str(number) if clashes else run.plugins
        written |= {folder / path: text for path, text in texts.items()}
        plugins.append(plugin or str((folder / code.main.relative_path).absolute()))
    for path, text in written.items():
        write_text(path, text)
    return plugins


def find_copy(run: RunFolder, name: str) -> Path | None:
    return next((file for file in sorted(run.plugins.rglob("*.py")) if file.as_posix().endswith(f"/{name}")), None)


def edited_ideas(stored: Stored, ideas: Ideas) -> list[str]:
    own = {name: choice.definition for name, choice in ideas.chosen.items() if not choice.definition.built_in}
    return [name for name in own.keys() & stored.keys() if own[name].fingerprint != stored[name]["fingerprint"]]


FORMAT_VERSION = 4


def describe_model(
    folder: Path,
    model: Transformer,
    tokenizer: Tokenizer,
    provenance: dict[str, Any],
    ideas: Ideas = NO_IDEAS,
    **checksums: str,
) -> None:
    """Write all but the weights. `provenance` says where those came from. A checkpoint has checksums of its own."""
    settings = {"model": asdict(model.config.explicit()), "vocab_size": model.vocab_size, "tokenizer": tokenizer.kind}
    if ideas:
        named = {
            name: StoredIdea(
                options=choice.options,
                built_in=choice.definition.built_in,
                fingerprint=choice.definition.fingerprint,
                plugin=choice.definition.code.main.relative_path.as_posix(),
            )
            for name, choice in ideas.chosen.items()
        }
        settings |= {"ideas": named, "ideas_seed": ideas.seed, "cacheable": model.additions.cacheable}
    write_json(folder / "config.json", settings | checksums | {"provenance": provenance}, FORMAT_VERSION)
    tokenizer.save(folder)


def save_model(
    folder: Path, model: Transformer, tokenizer: Tokenizer, provenance: dict[str, Any], ideas: Ideas = NO_IDEAS
) -> None:
    """Write the model folder, in place of any that is there."""
    with atomic(folder) as draft:
        draft.mkdir()
        save_weights(weights := draft / "model.safetensors", model.state_dict())
        describe_model(draft, model, tokenizer, provenance, ideas, weights_sha256=file_digest(weights))


def save_weights(path: Path, weights: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """safetensors refuses weights that share memory, so those are copied first."""
    uses = Counter(weight.untyped_storage().data_ptr() for weight in weights.values())
    apart = {
        name: (weight.clone() if uses[weight.untyped_storage().data_ptr()] > 1 else weight).cpu().contiguous()
        for name, weight in weights.items()
    }
    try:
        safetensors.torch.save_file(apart, path, metadata)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} cannot be written ({error}). Free some space and repeat the command.") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it


def _starting_tokens(new_id: int, tokenizer: Tokenizer) -> list[int]:
    """Find the old tokens whose mean starts a new one. A published model knows chats as lines with a name."""
    is_published = tokenizer.kind == "published"
    if new_id == tokenizer.end_of_turn_id:
        return tokenizer.encode_stretches(["\n"])[0] if is_published else [tokenizer.eod_id]
    role = role_of(tokenizer.token_name(new_id))
    return tokenizer.encode(role) if role and is_published else []


def _model_config(settings: Any) -> ModelConfig:
    """Refuse a key of a newer lm, which pydantic would pass over."""
    try:
        return ModelConfig(**settings).explicit()
    except TypeError as error:
        raise ValueError(error) from error


@dataclass(frozen=True)
class StoredModel:
    """A model on disk: the path of its weights, and its config.json.

    A run's checkpoints/ has the same settings and tokenizer as its model/, so a checkpoint opens as a model too.
    """

    weights: Path  # model.safetensors, or a checkpoint
    config: Annotated[ModelConfig, Field(alias="model"), PlainValidator(_model_config)]
    vocab_size: int
    tokenizer_kind: Annotated[str, Field(alias="tokenizer")]
    provenance: dict[str, Any]
    ideas: Stored
    ideas_seed: int
    cacheable: bool
    weights_sha256: str | None = None  # lm 0.1 and 0.2 stored none
    start_sha256: str | None = None  # in a checkpoint of adapters: of the weights that they adapt

    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.weights.parent, self.tokenizer_kind)
        if tokenizer.vocab_size != self.vocab_size:
            raise UserError(f"The tokenizer in {self.weights.parent} is not its model's. Restore the original one.")
        return tokenizer

    @property
    def run(self) -> RunFolder | None:
        """The run that it lies in, if any."""
        return self.around if self.around.exists() else None

    @property
    def around(self) -> RunFolder:
        """The folder where its run would be."""
        return RunFolder(self.weights.absolute().parents[1])

    @property
    def speakers(self) -> Speakers:
        if "masked_roles" not in self.provenance and self.run:  # lm 0.2 noted them only there
            return Speakers(masked=self.run.config()["loss"]["ignore_roles"], is_ranked=False)
        noted = self.provenance
        return Speakers(noted.get("roles", []), noted.get("masked_roles", []), noted.get("roles_ranked", False))

    def find_ideas(self, plugins: Sequence[str | Path] = ()) -> Ideas:
        """Look among lm's ideas, the running script's and `plugins`, and never in the files beside the model."""
        catalog = Catalog(plugins)
        chosen = {}
        for name, idea in self.ideas.items():
            definition = built_in_idea(name) if idea["built_in"] else catalog.own("idea", name)
            copy = find_copy(self.around, idea["plugin"])
            kept = f" The run keeps its own copy, for you to read and use: {shlex.quote(str(copy))}" if copy else ""
            if definition is None:
                raise UserError(
                    f"This model needs the idea {name}, from the plug-in {idea['plugin']}. lm runs only code that "
                    f"you name: add --plugin FILE, or plugins=FILE in Python or in training.{kept}"
                )
            if not definition.built_in and definition.fingerprint != idea["fingerprint"]:
                warn(f"The code of the idea {name} has changed since this model was trained.{kept}")
            chosen[name] = Choice(definition, dict(idea["options"]))
        return Ideas(chosen, self.ideas_seed)

    def build(self, config: ModelConfig, tokenizer: Tokenizer, ideas: Ideas) -> Transformer:
        """Put the weights into a model with that config and tokenizer. Ideas that are new to it edit those weights."""
        shape = config, tokenizer.vocab_size, tokenizer.eod_id
        needs_weights = self.ideas and not ideas.only_mix
        model = fresh_model(*shape, seed=ideas.seed) if needs_weights else weightless_model(*shape)
        if self.ideas:
            self._apply(ideas, model)
        path = self.weights
        try:
            weights = self._from_checkpoint(ideas) if path.suffix == ".ckpt" else self._checked_weights()
            self._resize(weights, model, tokenizer)
            model.load_state_dict(weights, assign=not needs_weights)
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            if self.ideas and "state_dict" in str(error):
                raise UserError(
                    f"{path} does not fit the model that its ideas now make. Use the plug-in as it was in training, "
                    "of which the run keeps a copy in its plugins folder."
                ) from error
            raise self._damage("is missing, damaged or another model's") from error
        for name, weight in model.named_parameters():  # an idea's buffer, such as a mask, may hold an infinity
            if not weight.isfinite().all():
                raise self._damage(f"is damaged: {name} holds a number that is not finite")
        return model if self.ideas else ideas.applied_to(model)

    def _resize(self, weights: dict[str, Tensor], model: Transformer, tokenizer: Tokenizer) -> None:
        """Drop the positions beyond a shorter context, and add rows for new tokens."""
        new_ids = range(self.vocab_size, tokenizer.vocab_size)
        for name, wanted in model.state_dict().items():
            table = weights.get(name, wanted)
            if table.shape == wanted.shape or name in model.additions.empty_buffers:
                continue
            if name.endswith("positions.weight"):
                weights[name] = table[: len(wanted)]
            elif new_ids:
                if (len(table), wanted.shape) != (self.vocab_size, (tokenizer.vocab_size, *table.shape[1:])):
                    raise UserError(
                        f"{name} of train.init_from depends on the vocabulary's size without having one row for each "
                        "token, so it cannot take new speakers. In its idea, size it by `model.config.first_vocab_size "
                        "or model.vocab_size`. Or set tokenizer.add_roles=false, which spells their names out."
                    )
                average = table.mean(0)  # which disturbs the model least
                rows = [table[ids].mean(0) if (ids := _starting_tokens(id, tokenizer)) else average for id in new_ids]
                weights[name] = torch.cat([table, torch.stack(rows)])

    def known_tokens(self, tokenizer: Tokenizer) -> int:
        """Count the tokens of a tokenizer that it was trained with. New ones may have taken its spare rows."""
        own = self.tokenizer()
        changed = (id for id in range(self.vocab_size) if own.token_name(id) != tokenizer.token_name(id))
        return next(changed, self.vocab_size)

    def adapted_model(self, init_from: str) -> "StoredModel":
        """Find the model that this checkpoint's adapters were trained on."""
        start = find_model(init_from)
        if file_digest(start.weights) != self.start_sha256:
            revision = self.run and self.run.manifest().start_revision
            raise UserError(
                f"{self.weights} holds only adapters, and {init_from} no longer has the weights that they adapt"
                f"{f', which are those of @{revision}' if revision else ''}. Restore those, or name them in "
                "train.init_from. A finished run's model folder does not need them."
            )
        return start

    def _from_checkpoint(self, ideas: Ideas) -> dict[str, Tensor]:
        weights = load_checkpoint(self.weights)["model"]
        if not self.start_sha256:
            return weights
        if not self.run:
            raise UserError(
                f"{self.weights} holds only LoRA adapters, and lm needs their run to find the model that they adapt. "
                "Put the checkpoint back in its run, or use the run's model folder, which can be copied."
            )
        train = self.run.config()["train"]
        start = self.adapted_model(train["init_from"])
        tokenizer = self.tokenizer()
        model = start.build(self.config, tokenizer, ideas if self.ideas else NO_IDEAS)
        add_adapters(model, train["lora"], 0, start.known_tokens(tokenizer))
        model.load_state_dict(weights)
        merge_adapters(model)
        return model.state_dict()

    def _checked_weights(self) -> dict[str, Tensor]:
        weights = safetensors.torch.load_file(self.weights)
        if self.weights_sha256 and file_digest(self.weights) != self.weights_sha256:
            raise self._damage("is damaged or another model's: its checksum is not the one in config.json")
        return weights

    def _damage(self, what: str) -> UserError:
        run = RunFolder(self.weights.parent.parent)
        can_mend = self.weights.parent == run.model and run.checkpoint("last").is_file()
        hint = f"Delete {run.model} and make it again with {_resume(run)}" if can_mend else "Restore it from a copy."
        return UserError(f"{self.weights} {what}. {hint}")

    def load(self, device: str = "cpu", ideas: Ideas | None = None) -> tuple[Transformer, Tokenizer]:
        try:
            torch.zeros(1, device=device)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise UserError(f"There is no device '{device}' here. Use cpu, or cuda or mps if you have one.") from error
        tokenizer = self.tokenizer()
        ideas = self.find_ideas() if ideas is None else ideas
        model = self.build(self.config, tokenizer, ideas)
        model.additions.cacheable = suits_the_cache(model) if edited_ideas(self.ideas, ideas) else self.cacheable
        return model.to(device).eval(), tokenizer

    def _apply(self, ideas: Ideas, model: Transformer) -> None:
        codes = [choice.definition.code for choice in ideas.chosen.values()]
        options = [value for choice in ideas.chosen.values() for value in choice.options.values()]
        for path, content in files_read(codes, options, lambda: ideas.applied_to(model)).items():
            if content not in self.provenance.get("files_read", [content]):
                warn(f"{path}, which an idea reads, has changed since this model was trained. Restore it.")


def find_model(path: str | Path) -> StoredModel:
    """Find the model of a run, a model folder, a run's checkpoint, or of hf://OWNER/NAME if that is in the cache."""
    path = hub_entry(str(path)) if str(path).startswith(HUB) else one_run(path)
    run = RunFolder(path)
    for weights in [path] if path.suffix == ".ckpt" else [folder / "model.safetensors" for folder in (run.model, path)]:
        if (file := weights.with_name("config.json")).is_file():
            settings = read_json(file, FORMAT_VERSION) | {"weights": weights}
            if not settings.get("ideas"):
                settings |= {"ideas": {}, "ideas_seed": 0, "cacheable": True}
            return validated(StoredModel, settings, file, "Restore it, or upgrade lm if it is from a newer lm.")
    if path.suffix == ".ckpt" and path.is_file():
        raise UserError(f"{path.with_name('config.json')} is missing, and {path.name} needs it. Restore it.")
    if run.exists():
        last = run.checkpoint("last")
        hint = f"Use {last}, or finish it with {_resume(run)}" if last.exists() else "Repeat its command."
        raise UserError(f"{path} has no model yet: the run is {run.status()}. {hint}")
    raise UserError(f"{path} is not a run or a model folder. Check the path: `lm runs` lists the runs.")


def _resume(run: RunFolder) -> str:
    return "python -m lm.train " + shlex.quote(f"run.resume={run.path}")
