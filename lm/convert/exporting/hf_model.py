"""A folder that transformers loads, with a tokenizer that gives the same ids.

A model that no stock architecture expresses travels with lm's code and its ideas', for `trust_remote_code`.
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
from lm.convert import architectures as stock
from lm.convert.exporting import plugin_api
from lm.convert.exporting.chat_template import jinja_template
from lm.convert.exporting.targets import Export
from lm.data.tokenizers.base import SPACE_MARK, Tokenizer
from lm.data.tokenizers.own import ModelProto, Piece
from lm.data.tokenizers.published import PublishedTokenizer
from lm.errors import UserError, import_extra
from lm.ideas.chosen import Ideas
from lm.inference.chat_roles import ChatRoles, plain_start
from lm.inference.generation import Sampling
from lm.model.init import parameter_count
from lm.model.published import PublishedModel
from lm.model.transformer import Transformer
from lm.plugins.catalog import Definition
from lm.plugins.snapshot import Module, reachable_statements
from lm.source import file_of
from lm.storage.model_folder import save_weights

API = "convert.exporting.plugin_api"
EXPORTED_PACKAGES = "lm.model.", "lm.ops."
ENTRY = "modeling_lm"
OWN_IMPORT = re.compile(r"^( *from )lm\.([\w.]+)(?= import )", re.MULTILINE)


def write_code(folder: Path, model: Transformer, ideas: Ideas) -> dict[str, Any]:
    """Return the settings that go with it. The files lie side by side, as transformers follows no subfolders."""
    sources: dict[str, str] = {}  # by flat module name
    _collect(f"convert.exporting.{ENTRY}", sources)
    of_ideas = {}
    for number, (name, choice) in enumerate(sorted(ideas.chosen.items())):
        function = _collect_idea(name, choice.definition, f"idea{number}_", sources)
        tuples = [key for key, option in choice.definition.options.items() if option.passed([]) == ()]
        of_ideas[name] = {"function": function, "options": choice.options, "tuples": tuples}
    imports = "".join(f"from .{name} import __doc__ as _\n" for name in sources if name != ENTRY)
    sources[ENTRY] += "\n\n# This runs the ideas' files. Also, early transformers 5 loads only the files named here.\n"
    sources[ENTRY] += imports
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source, encoding="utf-8")
    return {
        "model_type": "lm",
        "architectures": ["LmForCausalLM"],
        "auto_map": {"AutoConfig": f"{ENTRY}.LmConfig", "AutoModelForCausalLM": f"{ENTRY}.LmForCausalLM"},
        "lm_settings": asdict(model.config.explicit()),
        "eod_id": model.eod_id,
        "lm_ideas": of_ideas,
        "lm_ideas_seed": ideas.seed,
        "lm_cacheable": model.cacheable,
        "lm_buffer_shapes": {name: model.get_buffer(name).shape for name in sorted(model.additions.empty_buffers)},
        **stock.shape_settings(model.config),  # other tools look for these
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


def _collect(module: str, sources: dict[str, str]) -> None:
    """Add a module of lm and all that it imports from lm, with those imports made relative."""
    if (name := _flat_name(module)) not in sources:
        _add(name, file_of(f"lm.{module}").read_text(encoding="utf-8"), sources)


def _add(name: str, source: str, sources: dict[str, str]) -> None:
    sources[name] = OWN_IMPORT.sub(lambda found: f"{found[1]}.{_flat_name(found[2])}", source)
    for _, imported in OWN_IMPORT.findall(source):
        _collect(imported, sources)


def _flat_name(module: str) -> str:
    return ENTRY if module.endswith(ENTRY) else "lm_" + module.replace(".", "_")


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
        hint = "Do without it." if base else f"Write `from {whole} import NAME`."
        raise UserError(f"An idea cannot be exported, since {self.module.file} uses `{whole}`. {hint}")


# A chat template can only ask for a control token by spelling it, and ordinary text must not. So a chat model's
# control tokens end in this: a noncharacter, which Unicode reserves for such internal use.
CONTROL_MARK = "\ufdd0"
PROBES = "Some English.", "日本語の文。", "def f(x):\n\treturn x", *(f"a{' ' * count}b" for count in range(80))


def write_tokenizer(folder: Path, tokenizer: Tokenizer, roles: ChatRoles | None, context: int) -> None:
    library = import_extra("tokenizers", "hf")
    if isinstance(tokenizer, PublishedTokenizer):
        mark = ""
        converted = library.Tokenizer.from_str(tokenizer.backend.to_str())
    else:
        mark = CONTROL_MARK if tokenizer.roles else ""
        converted = _from_sentencepiece(library, ModelProto.FromString(tokenizer.serialized), mark)
    if any(converted.encode(text, add_special_tokens=False).ids != tokenizer.encode(text) for text in PROBES):
        warn("transformers will split some text, such as a run of spaces, into other tokens than lm does.")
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
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer.json").write_text(converted.to_str(), encoding="utf-8")
    _write_json(folder / "tokenizer_config.json", settings)
    if roles:
        template = jinja_template(tokenizer, roles, names, mark, marks_answers=True)
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _from_sentencepiece(library: Any, proto: Any, mark: str) -> Any:
    # Pieces get real spaces, which leaves a literal U+2581 to byte fallback, as in our own encoding.
    names = [
        piece.piece + mark if piece.type in (Piece.CONTROL, Piece.UNKNOWN) else piece.piece.replace(SPACE_MARK, " ")
        for piece in proto.pieces
    ]

    def named(*kinds: int) -> list[str]:
        return [name for name, piece in zip(names, proto.pieces, strict=True) if piece.type in kinds]

    controls = named(Piece.CONTROL, Piece.UNKNOWN)
    split = library.pre_tokenizers.Split
    splits = [split(mark, "removed")] if mark else []
    spec = proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        # SentencePiece ignores a symbol's stored score, and favours it by its length in bytes.
        scores = [
            0.1 * (len(piece.piece.encode()) - 1) if piece.type == Piece.USER_DEFINED else piece.score
            for piece in proto.pieces
        ]
        model = library.models.Unigram(list(zip(names, scores, strict=True)), spec.unk_id, spec.byte_fallback)
    else:
        model = _bpe(library, proto, names)
        if symbols := named(Piece.USER_DEFINED):
            longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
            splits.append(split(library.Regex(longest_first), "isolated"))
    splits.append(split(library.Regex(_name_openings([*controls, *named(Piece.BYTE)])), "merged_with_previous"))

    # lm's own tokenizers change no text, but one from elsewhere may.
    rules = proto.normalizer_spec
    normalizers = library.normalizers
    steps = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(library.Regex(" {2,}"), " "), normalizers.Replace(library.Regex(r"\A | \z"), "")]
    decoders = [library.decoders.ByteFallback(), library.decoders.Fuse()]
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
        decoders.append(library.decoders.Strip(" ", left=1))

    converted = library.Tokenizer(model)
    converted.normalizer = normalizers.Sequence(steps)
    converted.pre_tokenizer = library.pre_tokenizers.Sequence(splits)
    converted.decoder = library.decoders.Sequence(decoders)
    converted.add_special_tokens(controls)
    return converted


def _name_openings(names: list[str]) -> str:
    """Return a pattern for the "<0" of "<0x41>" and the like.

    Cut there, text that spells such a name cannot match its token; and no learnt piece joins a sign to a letter.
    """
    parts = filter(None, (re.fullmatch("([^A-Za-z]+)([A-Za-z].*)", name) for name in names))
    return "|".join(f"{re.escape(part[1])}(?={re.escape(part[2])})" for part in parts) or "(?!)"


def _bpe(library: Any, proto: Any, names: list[str]) -> Any:
    """SentencePiece stores no merges: it joins any two pieces that make a third. Characters alone have none."""
    scores = {name: piece.score for name, piece in zip(names, proto.pieces, strict=True) if piece.type == Piece.NORMAL}
    merges = import_extra("transformers.tokenization_utils_base", "hf").generate_merges(scores, scores)
    return library.models.BPE(
        {name: id for id, name in enumerate(names)},
        merges,
        unk_token=names[proto.trainer_spec.unk_id],
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=any(piece.type == Piece.USER_DEFINED for piece in proto.pieces),  # no merges lead to a symbol
    )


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
    write_tokenizer(export.draft, tokenizer, export.roles, model.max_length)
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eod_id, "pad_token_id": tokenizer.eod_id}
    obstacle = ", ".join(f"ideas.{name}" for name in export.ideas.chosen) or stock.obstacle(model.config)
    cache = {"use_cache": False} if obstacle and not model.cacheable else {}
    if isinstance(model, PublishedModel) and not obstacle:
        if not model.config.tied_head:  # the export for llama.cpp may have given it a head of its own
            model.network.config.tie_word_embeddings = False
        model.network.save_pretrained(export.draft)
        class_name = type(model.network).__name__
    else:
        if obstacle:
            settings = write_code(export.draft, model, export.ideas)
            weights = nn.Module.state_dict(model, prefix="model.")  # with tied weights under each of their names
        else:
            settings, weights = stock.FAMILIES[model.config.arch](model)
        # No pad token here: Llama would stop training that row of the embedding.
        shared = {"vocab_size": model.vocab_size, "dtype": "float32", **ids, "pad_token_id": None}
        _write_json(export.draft / "config.json", settings | shared | cache)
        save_weights(export.draft / "model.safetensors", weights, {"format": "pt"})
        [class_name] = settings["architectures"]
    form = f"It loads as `{class_name}`."
    if obstacle:
        form = f"No stock architecture has `{obstacle}`, so the model's code is in this folder."
    generation = {name: getattr(Sampling, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    # transformers has no window rule to go on with.
    generation["max_new_tokens"] = min(Sampling.max_new_tokens, max(1, model.max_length // 2))
    generation |= ids | {"do_sample": True, "eos_token_id": tokenizer.stop_ids}
    if tokenizer.banned_in_exports:
        generation["suppress_tokens"] = tokenizer.banned_in_exports
    _write_json(export.draft / "generation_config.json", generation | cache)

    load = ", trust_remote_code=True" if obstacle else ""
    (export.draft / "README.md").write_text(_card(export, form, load), encoding="utf-8", errors="backslashreplace")
    usage = f"transformers.AutoModelForCausalLM.from_pretrained({str(export.out)!r}{load})"
    return [f"Wrote {export.out}. In Python: {usage}"]


def _card(export: Export, form: str, load: str) -> str:
    config = export.model.config
    settings = asdict(config) | {"vocab_size": export.model.vocab_size, "roles": export.tokenizer.roles}
    if export.roles:
        settings |= {"user": export.roles.asks, "assistant": export.roles.answers}
    return CARD.format(
        family=config.arch,
        parameters=parameter_count(export.model),
        version=__version__,
        form=form,
        context=export.model.max_length,
        load=load,
        inputs=CHAT_EXAMPLE if export.tokenizer.roles else PROMPT_EXAMPLE,
        provenance=_code_block(export.provenance),
        settings=_code_block(settings),
    )


def _code_block(content: object) -> str:
    """Indented and not fenced, so that nothing in it can end the block."""
    return textwrap.indent(json.dumps(content, indent=2, ensure_ascii=False), "    ")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
