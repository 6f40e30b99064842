"""Reading a published model's tokenizer, and what its control tokens are for."""

import json
from pathlib import Path
from typing import Any

from lm.convert.importing.chat_template import NO_TEMPLATE, check_chat_format, read_chat_format
from lm.convert.importing.hub import reading
from lm.data.tokenizers.published import ByteBpeTokenizer, PublishedTokenizer
from lm.errors import UserError

PROBE = "Some English,  12 numbers and\n\t日本語."


def read_published_tokenizer(folder: Path, rows: int, with_chat: bool) -> PublishedTokenizer:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "merges.txt")):
        raise UserError(f"{folder} has no tokenizer.json. Copy the model's tokenizer files there.")
    with reading(folder, "a tokenizer") as transformers:
        # AutoTokenizer would rebuild it by its class's habits, which are not always how the model was trained.
        as_published = (folder / "tokenizer.json").is_file()
        loader = transformers.PreTrainedTokenizerFast if as_published else transformers.AutoTokenizer
        theirs = loader.from_pretrained(folder, trust_remote_code=False)
        backend = theirs.backend_tokenizer
        ends = _end_ids(folder, theirs)
        _require_known_kind(folder, backend)
        marked = theirs(PROBE, return_special_tokens_mask=True)
        start = marked["input_ids"][: marked["special_tokens_mask"].index(0)]
        chat = read_chat_format(folder, theirs) if with_chat and theirs.chat_template else None
        in_turns = chat.turn("user", "") + chat.turn("assistant", "") if chat else ""
        tokenizer = PublishedTokenizer.of(backend, rows, _separator(folder, theirs, ends, in_turns), start, ends, chat)
        if tokenizer.decode(tokenizer.encode("Some English.")) != "Some English.":
            raise UserError(f"The tokenizer in {folder} changes plain text, so lm cannot use it. Choose another model.")
        if chat:
            check_chat_format(folder, theirs, tokenizer)
    return tokenizer


def read_gpt2_tokenizer(folder: Path) -> ByteBpeTokenizer:
    hint = "Copy the model's tokenizer files there, or give its SentencePiece model with --tokenizer FILE."
    if not any((folder / name).is_file() for name in ("tokenizer.json", "merges.txt")):
        raise UserError(f"{folder} has no tokenizer.json, nor vocab.json and merges.txt. {hint}")
    with reading(folder, "a tokenizer") as transformers:
        backend = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    if type(backend.decoder).__name__ != "ByteLevel" or backend.token_to_id("<|endoftext|>") is None:
        raise UserError(f"The tokenizer in {folder} is not of GPT-2's kind, bytes with <|endoftext|>. {hint}")
    return ByteBpeTokenizer(backend.to_str().encode())


def _require_known_kind(folder: Path, backend: Any) -> None:
    kind = type(backend.model).__name__
    if kind == "BPE" and not ("ByteLevel" in repr(backend.decoder) or backend.model.byte_fallback):
        kind = "BPE without bytes"
    if kind != "BPE":
        hint = "lm reads only BPE, on bytes or with byte fallback. Choose another model."
        raise UserError(f"The tokenizer in {folder} is {kind}. {hint}")


def _end_ids(folder: Path, theirs: Any) -> list[int]:
    """List the tokens that end an output, according to any of the model's files."""
    ids = [theirs.eos_token_id]
    for file in filter(Path.is_file, (folder / "generation_config.json", folder / "config.json")):
        named = json.loads(file.read_bytes()).get("eos_token_id")
        ids += named if isinstance(named, list) else [named]
    return [id for id in dict.fromkeys(ids) if id in theirs.added_tokens_decoder]


def _separator(folder: Path, theirs: Any, ends: list[int], in_turns: str) -> int:
    """The token between documents. A chat model's eos_token often ends every turn, and then it cannot be that one."""
    controls = {id: token.content for id, token in theirs.added_tokens_decoder.items() if token.special}
    usual = [id for id, name in controls.items() if name in ("<|endoftext|>", "<|end_of_text|>")]
    for id in *ends, *usual, theirs.bos_token_id, theirs.pad_token_id:
        if id in controls and controls[id] not in in_turns:
            return id
    hint = NO_TEMPLATE if in_turns else "Set eos_token in its tokenizer_config.json."
    raise UserError(f"The tokenizer in {folder} has no control token that can separate documents. {hint}")
