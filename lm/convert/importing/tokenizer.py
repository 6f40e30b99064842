"""Reading a published model's tokenizer, and its chat template, which is code, into a `ChatFormat`, which is not.

transformers runs the template on made-up chats, in Jinja's sandbox. That limits neither time nor memory, so it runs in
a process of its own. The format is read off the results and checked on other chats. The template itself is not kept.
"""

import json
import multiprocessing
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from lm.console import warn
from lm.convert.importing.hub import reading
from lm.data.tokenizers.published import ChatFormat, PublishedTokenizer
from lm.errors import UserError

MOST_SECONDS = 5
MOST_BYTES = 2**28  # beyond what the process starts with
LONGEST_TEXT = 100_000


Turns = Sequence[tuple[str, str]]

NO_TEMPLATE = "Import it with --no-chat-template, and fine-tune it on chats."
SLOT = "lm0slot0text"
SYSTEM = "system", "Answer briefly.\nBe kind."
QUESTION = "user", "What is 12 + 30?"
ANSWER = "assistant", "It is 42.\n\n答えは 42 です。"
PADDED = ("user", "\n  def f(x):\n\treturn {x}  \n"), ("assistant", " <b>\"Fine\" & 'good'</b>\n")
PROMPTS: list[Turns] = [[QUESTION], [QUESTION, ANSWER, QUESTION], [*PADDED, QUESTION, ANSWER, PADDED[0]]]
# A template may treat these in ways of its own. They are no reason to refuse a model.
SPECIAL_CASES: dict[str, tuple[Turns, str | None]] = {
    "a system message": ([SYSTEM, QUESTION], "assistant"),
    "the last answer of a chat": ([QUESTION, ANSWER], None),
    "reasoning in earlier answers": ([QUESTION, ("assistant", "<think>\nHm.\n</think>\n\n42"), QUESTION], "assistant"),
    "a tool's result": ([QUESTION, ANSWER, ("tool", "42")], "assistant"),
}


def read_chat_format(theirs: Any) -> ChatFormat:
    if "strftime_now" in theirs.get_chat_template():
        raise _refusal(theirs, "writes today's date")
    written = _render(theirs, [("user", SLOT), ("assistant", SLOT), ("user", SLOT)], must_work=True)
    if written.count(SLOT) != 3:
        raise _refusal(theirs, "does not write each message once")
    head, to_answer, to_question, _ = written.split(SLOT)
    controls = [token.content for token in theirs.added_tokens_decoder.values() if token.special]
    end = max(filter(to_answer.startswith, controls), key=len, default="")
    if not (end and to_question.startswith(end)):
        raise _refusal(theirs, "does not end every turn with the same control token")
    answer, question = to_answer.removeprefix(end).lstrip(), to_question.removeprefix(end).lstrip()
    if answer.startswith(question) or question.startswith(answer) or end in answer + question:
        raise _refusal(theirs, "does not start the speakers' turns in distinct ways")
    before, name, after = question.partition("user")
    chat = ChatFormat(
        opening=head.removesuffix(question),
        starts={"user": question, "assistant": answer},
        end_of_turn=end,
        gap=to_answer.removeprefix(end).removesuffix(answer),
        trims=f" {SLOT} " not in _render(theirs, [("user", f" {SLOT} ")]),
    )
    return _with_system(replace(chat, around_other_role=(before, after)) if name else chat, theirs)


def _with_system(chat: ChatFormat, theirs: Any) -> ChatFormat:
    """Add the system turn, unless the template has none, or one that is not like other turns."""
    start = _render(theirs, [("system", SLOT), QUESTION]).partition(SLOT)[0]
    opening = chat.opening
    default = None
    if not start.startswith(opening):  # so a chat without a system turn gets a default one
        default = opening.removeprefix(start).removesuffix(chat.end_of_turn + chat.gap)
        bos = theirs.bos_token or ""
        opening = bos if start.startswith(bos) and not chat.start("user").startswith(bos) else ""
    starts = {"system": start.removeprefix(opening)} | chat.starts
    found = replace(chat, opening=opening, starts=starts, default_system=default)
    agrees = all(
        _render(theirs, turns) == found.write(turns, "assistant")
        for turns in ([QUESTION], [SYSTEM, QUESTION], [SYSTEM, *PROMPTS[-1]])
    )
    return found if agrees and len(set(starts.values()) - {""}) == len(starts) else chat


def check_chat_format(theirs: Any, ours: PublishedTokenizer) -> None:
    def agrees(turns: Turns, next_role: str | None) -> bool:
        ids = theirs.encode(_render(theirs, turns, next_role), add_special_tokens=False)
        return ids == ours.encode_chat(turns, next_role)

    if not all(agrees(turns, "assistant") for turns in PROMPTS):
        raise _refusal(theirs, "writes a turn differently depending on its place or its text")
    if cases := [name for name, chat in SPECIAL_CASES.items() if not agrees(*chat)]:
        warn(f"The model's chat template has its own rule for {', '.join(cases)}. lm writes every turn in one way.")
    if options := [name for name in ("tools", "documents", "enable_thinking") if name in theirs.get_chat_template()]:
        warn(f"lm does not keep these options of the model's chat template: {', '.join(options)}.")


def _render(theirs: Any, turns: Turns, next_role: str | None = "assistant", must_work: bool = False) -> str:
    """Write the chat out, in a process with limited time and memory. It is empty if the template refuses it."""
    messages = [{"role": role, "content": text} for role, text in turns]
    reader, writer = multiprocessing.Pipe(duplex=False)

    def send() -> None:
        try:
            text = theirs.apply_chat_template(messages, add_generation_prompt=next_role is not None, tokenize=False)
            writer.send((text[: LONGEST_TEXT + 1], None))
        except Exception as error:
            writer.send(("", f"{error!r:.200}"))

    child = multiprocessing.get_context("fork").Process(target=send)
    most_memory = psutil.Process().memory_info().rss + MOST_BYTES
    deadline = time.monotonic() + MOST_SECONDS
    child.start()
    try:
        with suppress(psutil.NoSuchProcess):  # it has just ended
            while not reader.poll(0.01):
                if time.monotonic() > deadline or psutil.Process(child.pid).memory_info().rss > most_memory:
                    raise _refusal(theirs, f"needs more than {MOST_SECONDS} seconds or {MOST_BYTES // 2**20} MB")
        text, failure = reader.recv()
    finally:
        child.kill()
        child.join()
    if failure and must_work:
        raise _refusal(theirs, f"fails on a plain chat ({failure})")
    if len(text) > LONGEST_TEXT:
        raise _refusal(theirs, f"writes over {LONGEST_TEXT:,} characters")
    return text


def _refusal(theirs: Any, reason: str) -> UserError:
    return UserError(f"The chat template in {theirs.name_or_path} {reason}, which lm cannot represent. {NO_TEMPLATE}")


PROBE = "Some English,  12 numbers and\n\t日本語."


def read_published_tokenizer(folder: Path, rows: int, with_chat: bool, is_gpt2: bool = False) -> PublishedTokenizer:
    """GPT-2 adds nothing before a prompt, but it was trained on documents that each follow a separator."""
    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "*.model", "merges.txt", "vocab.txt")):
        raise UserError(f"{folder} has no tokenizer.json. Copy the model's tokenizer files there.")
    with reading(folder, "a tokenizer") as transformers:
        # AutoTokenizer would rebuild it by its class's habits, which are not always how the model was trained.
        as_published = (folder / "tokenizer.json").is_file()
        loader = transformers.PreTrainedTokenizerFast if as_published else transformers.AutoTokenizer
        theirs = loader.from_pretrained(folder, trust_remote_code=False)
        ends = _end_ids(folder, theirs)
        marked = theirs(PROBE, return_special_tokens_mask=True)
        start = marked["input_ids"][: marked["special_tokens_mask"].index(0)]
        chat = read_chat_format(theirs) if with_chat and theirs.chat_template and not is_gpt2 else None
        in_turns = chat.turn("user", "") + chat.turn("assistant", "") if chat else ""
        separator = _separator(folder, theirs, ends, in_turns)
        start = start or [separator] * is_gpt2
        tokenizer = PublishedTokenizer.of(theirs.backend_tokenizer, rows, separator, start, ends, chat)
        ids = tokenizer.encode(PROBE)
        if "".join(tokenizer.decode(ids).split()) != "".join(theirs.decode(ids, skip_special_tokens=True).split()):
            raise UserError(f"lm cannot tell what text the tokens of {folder} stand for. Choose another model.")
        if chat:
            check_chat_format(theirs, tokenizer)
    return tokenizer


def _end_ids(folder: Path, theirs: Any) -> list[int]:
    """List the tokens that end an output, according to any of the model's files."""
    ids = [theirs.eos_token_id]
    for file in filter(Path.is_file, (folder / "generation_config.json", folder / "config.json")):
        named = json.loads(file.read_bytes()).get("eos_token_id")
        ids += named if isinstance(named, list) else [named]
    return [id for id in dict.fromkeys(ids) if id in theirs.added_tokens_decoder]


def _separator(folder: Path, theirs: Any, ends: list[int], in_turns: str) -> int:
    """Find the token between documents. It cannot be an eos_token that also ends every turn of a chat."""
    controls = {id: token.content for id, token in theirs.added_tokens_decoder.items() if token.special}
    usual = [id for id, name in controls.items() if name in ("<|endoftext|>", "<|end_of_text|>")]
    for id in *ends, *usual, theirs.sep_token_id, theirs.bos_token_id, theirs.pad_token_id:
        if id in controls and controls[id] not in in_turns:
            return id
    hint = NO_TEMPLATE if in_turns else "Set eos_token in its tokenizer_config.json."
    raise UserError(f"The tokenizer in {folder} has no control token that can separate documents. {hint}")
