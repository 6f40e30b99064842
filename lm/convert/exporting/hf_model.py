"""A folder that transformers loads, with a tokenizer that gives the same ids.

If transformers has no architecture for a model, the folder also gets its code, for `trust_remote_code`.
"""

import ast
import json
import re
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from lm import __version__
from lm.console import warn
from lm.convert import architectures
from lm.convert.exporting import plugin_api
from lm.convert.exporting.chat_template import jinja_template
from lm.convert.exporting.targets import Export
from lm.data.tokenizers.base import SPACE_MARK
from lm.data.tokenizers.own import ModelProto, Piece
from lm.data.tokenizers.published import PublishedTokenizer
from lm.errors import UserError, import_extra
from lm.files import write_text
from lm.inference.chat_roles import plain_start
from lm.inference.generation import Sampling
from lm.model.init import parameter_count
from lm.model.published import PublishedModel
from lm.plugins.catalog import Definition
from lm.plugins.snapshot import Module, reachable_statements
from lm.source import file_of
from lm.storage.model_folder import save_weights

API = "convert.exporting.plugin_api"
EXPORTED_PACKAGES = "lm.model.", "lm.ops."
ENTRY = "modeling_lm"
OWN_IMPORT = re.compile(r"^( *from )lm\.([\w.]+)(?= import )", re.MULTILINE)


def _write_code(export: Export) -> dict[str, Any]:
    """Return the settings that go with the code. Its files lie side by side, as transformers follows no subfolders."""
    model = export.model
    sources: dict[str, str] = {}  # by flat module name
    _add(ENTRY, Path(__file__).with_name(f"{ENTRY}.py").read_text(encoding="utf-8"), sources)
    of_ideas = {}
    for number, (name, choice) in enumerate(sorted(export.ideas.chosen.items())):
        function = _collect_idea(name, choice.definition, f"idea{number}_", sources)
        tuples = [key for key, option in choice.definition.options.items() if option.passed([]) == ()]
        of_ideas[name] = {"function": function, "options": choice.options, "tuples": tuples}
    imports = "".join(f"from .{name} import __doc__ as _\n" for name in sources if name != ENTRY)
    sources[ENTRY] += "\n\n# This runs the ideas' files. Also, early transformers 5 loads only the files named here.\n"
    sources[ENTRY] += imports
    for name, source in sources.items():
        write_text(export.draft / f"{name}.py", source)
    return {
        "model_type": "lm",
        "architectures": ["LmForCausalLM"],
        "auto_map": {"AutoConfig": f"{ENTRY}.LmConfig", "AutoModelForCausalLM": f"{ENTRY}.LmForCausalLM"},
        "lm_settings": asdict(model.config.explicit()),
        "eod_id": model.eod_id,
        "lm_ideas": of_ideas,
        "lm_ideas_seed": export.ideas.seed,
        "lm_cacheable": model.cacheable,
        "lm_buffer_shapes": {name: model.get_buffer(name).shape for name in sorted(model.additions.empty_buffers)},
        **architectures.shape_settings(model.config),  # other tools look for these
        "max_position_embeddings": model.max_length,
    }


def _collect_idea(name: str, definition: Definition, prefix: str, sources: dict[str, str]) -> str:
    """Add its files, and return the key of its function in plugin_api.IDEAS."""
    if definition.pickled:
        raise UserError(
            f"The idea {name} has no source that an export could carry. Put it in a file, and add --plugin FILE."
        )
    modules = [definition.code.main, *definition.code.helpers]
    flat = {module.name: prefix + re.sub(r"\W", "_", module.name, flags=re.ASCII) for module in modules}
    for module in modules:
        tree = module.tree()
        if module is definition.code.main:  # the file's other ideas, and its script, stay with their owner
            tree.body = reachable_statements(tree, name)
        _add(flat[module.name], ast.unparse(_Relocated(module, flat).visit(tree)) + "\n", sources)
    file = definition.function.__code__.co_filename
    for module in modules:
        if module.file == file:
            return f"{flat[module.name]}.{name}"
    raise UserError(f"The idea {name} is defined in {file}, which the export cannot carry. Give that file as --plugin.")


def _add(name: str, source: str, sources: dict[str, str]) -> None:
    """Add a module and all that it imports from lm, with those imports made relative."""
    sources[name] = OWN_IMPORT.sub(lambda found: f"{found[1]}.{_flat_name(found[2])}", source)
    for _, module in OWN_IMPORT.findall(source):
        if _flat_name(module) not in sources:
            _add(_flat_name(module), file_of(f"lm.{module}").read_text(encoding="utf-8"), sources)


def _flat_name(module: str) -> str:
    return "lm_" + module.replace(".", "_")


class _Relocated(ast.NodeTransformer):
    """Makes the imports of lm, and of the user's other files, relative."""

    def __init__(self, module: Module, flat: dict[str, str]) -> None:
        self.module = module
        self.flat = flat | {"lm": _flat_name(API)}
        self.names_of_lm = {"lm"}

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        return [self._relative("", alias) or ast.Import([alias]) for alias in node.names]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        base = self.module.absolute(node)
        return [self._relative(base, alias) or ast.ImportFrom(base, [alias], 0) for alias in node.names]

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if getattr(node.value, "id", None) in self.names_of_lm:
            self._relative("lm", ast.alias(node.attr))
        return self.generic_visit(node)

    def _relative(self, base: str, alias: ast.alias) -> ast.stmt | None:
        """Return None for an import that stays as it is, and refuse one that the export cannot carry."""
        whole = f"{base}.{alias.name}".lstrip(".")
        bound = alias.asname or alias.name
        packages = {name.partition(".")[0] for name in self.flat}
        if whole.partition(".")[0] not in packages or base.startswith(EXPORTED_PACKAGES):
            return None
        is_package = not base and any(name.startswith(f"{whole}.") for name in self.flat)
        if whole in self.flat and "." not in bound and not is_package:
            if whole == "lm":
                self.names_of_lm.add(bound)
            return ast.ImportFrom(None, [ast.alias(self.flat[whole], bound)], 1)
        if base in self.flat and (base != "lm" or alias.name in plugin_api.__all__):
            return ast.ImportFrom(self.flat[base], [alias], 1)
        hint = "Rewrite the idea without it." if base else f"Write `from {whole} import NAME`."
        raise UserError(f"An idea cannot be exported, since {self.module.file} uses `{whole}`. {hint}")


# A chat template can only ask for a control token by spelling it, and ordinary text must not. So a chat model's
# control tokens end in this: a noncharacter, which Unicode reserves for such internal use.
CONTROL_MARK = "\ufdd0"
PROBES = "Some English.", "日本語の文。", "def f(x):\n\treturn x", *(f"a{' ' * count}b" for count in range(80))


def _write_tokenizer(export: Export) -> None:
    tokenizer = export.tokenizer
    roles = export.roles
    library = import_extra("tokenizers", "hf")
    if isinstance(tokenizer, PublishedTokenizer):
        mark = ""
        converted = library.Tokenizer.from_str(tokenizer.backend.to_str())
    else:
        mark = CONTROL_MARK if tokenizer.roles else ""
        converted = _from_sentencepiece(ModelProto.FromString(tokenizer.serialized), mark)
    if any(converted.encode(text, add_special_tokens=False).ids != tokenizer.encode(text) for text in PROBES):
        warn("transformers will split some text into other tokens than lm does, such as long runs of spaces.")
    names = [converted.id_to_token(id) for id in range(tokenizer.vocab_size)]

    # With add_special_tokens, a text starts as our prompts do.
    start = plain_start(tokenizer, roles)
    converted.post_processor = library.processors.TemplateProcessing(
        single="start $A",
        pair="start $A $B",
        special_tokens=[{"id": "start", "ids": start, "tokens": [names[id] for id in start]}],
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": names[tokenizer.bos_id],
        **dict.fromkeys(("eos_token", "pad_token"), names[tokenizer.eod_id]),
        "split_special_tokens": not tokenizer.roles,
        "padding_side": "left",
        "model_max_length": export.model.max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_text(export.draft / "tokenizer.json", converted.to_str())
    _write_json(export.draft / "tokenizer_config.json", settings)
    if roles:
        write_text(
            export.draft / "chat_template.jinja", jinja_template(tokenizer, roles, names, mark, marks_answers=True)
        )


def _from_sentencepiece(proto: Any, mark: str) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    # Pieces get real spaces, which leaves a literal U+2581 to byte fallback, as in our own encoding.
    names = [
        piece.piece + mark if piece.type in (Piece.CONTROL, Piece.UNKNOWN) else piece.piece.replace(SPACE_MARK, " ")
        for piece in proto.pieces
    ]

    def named(*kinds: int) -> list[str]:
        return [name for name, piece in zip(names, proto.pieces, strict=True) if piece.type in kinds]

    controls = named(Piece.CONTROL, Piece.UNKNOWN)
    split = pre_tokenizers.Split
    splits = [split(mark, "removed")] if mark else []
    spec = proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        # SentencePiece ignores a symbol's stored score, and favours it by its length in bytes.
        scores = [
            0.1 * (len(piece.piece.encode()) - 1) if piece.type == Piece.USER_DEFINED else piece.score
            for piece in proto.pieces
        ]
        model: Any = models.Unigram(list(zip(names, scores, strict=True)), spec.unk_id, spec.byte_fallback)
    else:
        # SentencePiece stores no merges: it joins any two pieces that make a third.
        normal = {name: p.score for name, p in zip(names, proto.pieces, strict=True) if p.type == Piece.NORMAL}
        symbols = named(Piece.USER_DEFINED)
        model = models.BPE(
            {name: id for id, name in enumerate(names)},
            import_extra("transformers.tokenization_utils_base", "hf").generate_merges(normal, normal),
            unk_token=names[spec.unk_id],
            fuse_unk=True,
            byte_fallback=spec.byte_fallback,
            ignore_merges=bool(symbols),  # No merges lead to a symbol.
        )
        if symbols:
            splits.append(split(Regex("|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))), "isolated"))
    splits.append(split(Regex(_name_openings([*controls, *named(Piece.BYTE)])), "merged_with_previous"))

    # lm's own tokenizers change no text, but one from elsewhere may.
    rules = proto.normalizer_spec
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    decoding = [decoders.ByteFallback(), decoders.Fuse()]
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
        decoding.append(decoders.Strip(" ", left=1))

    converted = Tokenizer(model)
    converted.normalizer = normalizers.Sequence(steps)
    converted.pre_tokenizer = pre_tokenizers.Sequence(splits)
    converted.decoder = decoders.Sequence(decoding)
    converted.add_special_tokens(controls)
    return converted


def _name_openings(names: list[str]) -> str:
    """Return a pattern for the "<0" of "<0x41>" and the like.

    Text is split after it, so text that spells such a name cannot become that token. No other token is lost, since
    none joins a sign to a letter.
    """
    parts = filter(None, (re.fullmatch("([^A-Za-z]+)([A-Za-z].*)", name) for name in names))
    return "|".join(f"{re.escape(part[1])}(?={re.escape(part[2])})" for part in parts) or "(?!)"


CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
---

# A {family}-family language model with {parameters:,} parameters

Exported by lm {version}. {form}
It reads at most {context:,} tokens, prompt and output together.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # where this file is
tokenizer = AutoTokenizer.from_pretrained(folder{load})
model = AutoModelForCausalLM.from_pretrained(folder{load})
inputs = {inputs}
print(tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True))
```

## Provenance

{provenance}

## Settings

{settings}
"""
PROMPT_EXAMPLE = 'tokenizer("The", return_tensors="pt")'
CHAT_EXAMPLE = """tokenizer.apply_chat_template(
    [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
)"""


def write(export: Export) -> list[str]:
    model = export.model
    tokenizer = export.tokenizer
    _write_tokenizer(export)
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eod_id, "pad_token_id": tokenizer.eod_id}
    obstacle = ", ".join(f"ideas.{name}" for name in export.ideas.chosen) or architectures.unsupported_setting(
        model.config
    )
    cache = {"use_cache": False} if obstacle and not model.cacheable else {}
    if isinstance(model, PublishedModel) and not obstacle:
        if not model.config.tied_head:  # the export for llama.cpp may have given it a head of its own
            model.network.config.tie_word_embeddings = False
        model.network.save_pretrained(export.draft)
        class_name = type(model.network).__name__
    else:
        if obstacle:
            settings = _write_code(export)
            weights = nn.Module.state_dict(model, prefix="model.")  # with tied weights under each of their names
        else:
            settings, weights = architectures.FAMILIES[model.config.arch](model)
        # No pad token here: Llama would stop training that row of the embedding.
        shared = {"vocab_size": model.vocab_size, "dtype": "float32", **ids, "pad_token_id": None}
        _write_json(export.draft / "config.json", settings | shared | cache)
        save_weights(export.draft / "model.safetensors", weights, {"format": "pt"})
        [class_name] = settings["architectures"]
    form = f"It loads as `{class_name}`."
    if obstacle:
        form = f"No architecture in transformers has `{obstacle}`, so the model's code is in this folder."
    generation = {name: getattr(Sampling, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    # Unlike lm, transformers cannot go on once the context is full.
    generation["max_new_tokens"] = min(Sampling.max_new_tokens, max(1, model.max_length // 2))
    generation |= ids | {"do_sample": True, "eos_token_id": tokenizer.stop_ids}
    if tokenizer.banned_in_exports:
        generation["suppress_tokens"] = tokenizer.banned_in_exports
    _write_json(export.draft / "generation_config.json", generation | cache)

    load = ", trust_remote_code=True" if obstacle else ""
    described = asdict(model.config) | {"vocab_size": model.vocab_size, "roles": tokenizer.roles}
    if export.roles:
        described |= {"user": export.roles.asks, "assistant": export.roles.answers}
    card = CARD.format(
        family=model.config.arch,
        parameters=parameter_count(model),
        version=__version__,
        form=form,
        context=model.max_length,
        load=load,
        inputs=CHAT_EXAMPLE if tokenizer.roles else PROMPT_EXAMPLE,
        provenance=_code_block(export.provenance),
        settings=_code_block(described),
    )
    write_text(export.draft / "README.md", card)
    usage = f"transformers.AutoModelForCausalLM.from_pretrained({str(export.out)!r}{load})"
    return [f"Wrote {export.out}. In Python: {usage}"]


def _code_block(content: object) -> str:
    """Indented and not fenced, so that nothing in it can end the block."""
    return textwrap.indent(json.dumps(content, indent=2, ensure_ascii=False), "    ")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")
