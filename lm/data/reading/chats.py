"""Puts a chat together from the fields of a record: messages, a question and an answer, or a preference pair."""

import re
from dataclasses import dataclass, replace
from typing import Any

from lm.data.reading.omissions import Omissions
from lm.data.reading.parsing import BadRecord, Fields, as_json, as_text, clean, plain_name, unpacked
from lm.data.reading.passages import MarkedTurn, Passage
from lm.data.speakers import ASSISTANT, SYSTEM, USER, usual_name

ROLE_FIELDS = ("role", "from", "speaker")
CONTENT_FIELDS = ("content", "value", "text", "parts")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALL_FIELDS = ("tool_calls", "function_call")
REFUSAL = "refusal"  # OpenAI's, in place of the content
SAID_FIELDS = CONTENT_FIELDS + REASONING_FIELDS + CALL_FIELDS
# False or 0 in one of these marks the turn as bad. The later ones came with the reader's third edition.
MARK_FIELDS = ("weight", "train", "training", "loss", "label")
LATER_MARK_FIELDS = ("loss_weight", "loss_mask", "loss_scale", "trainable")
TEXT_PART_FIELDS = ("text", "value", "content")
CALL_PARTS = ("tool_use", "tool_call", "function_call")
_MEDIA = re.compile("image|audio|video|inline|file_?data", re.IGNORECASE)  # in the name of a field
_USUAL_MESSAGES = {("role", "content"), ("from", "value")}
CHAT_FIELDS = ("messages", "conversations", "conversation")
QUESTION_FIELDS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "human", "user")
DETAIL_FIELDS = ("input", "context")  # they follow the question
ANSWER_FIELDS = ("output", "completion", "response", "solution", "answer", "target", "targets", "assistant", "gpt")
CHOSEN_FIELDS = ("chosen", "chosen_response")
REJECTED_FIELDS = ("rejected", "rejected_response")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
TOOL_FIELDS = ("tools", "functions")
# All that ChatReader may look for in a record.
RECORD_FIELDS = (
    *(*QUESTION_FIELDS, *DETAIL_FIELDS, *ANSWER_FIELDS, *CHOSEN_FIELDS, *REJECTED_FIELDS),
    *(*REASONING_FIELDS, *SYSTEM_FIELDS, *TOOL_FIELDS, "history"),
)


def is_message(value: Any) -> bool:
    return bool(Fields(value).present(ROLE_FIELDS))


def is_exchange(value: Any) -> bool:
    """Tell whether it has the fields of a question with its answer, or of a preference pair."""
    fields = Fields(value)
    return bool(fields.present(CHOSEN_FIELDS) or (fields.present(QUESTION_FIELDS) and fields.present(ANSWER_FIELDS)))


def as_messages(value: Any) -> list[Any] | None:
    """Return a message or a list of them as a list, even from the cell of a table. Anything else gives None."""
    messages = _listed(unpacked(value))
    is_chat = messages and is_message(messages[0]) and Fields(messages[0]).present(SAID_FIELDS)
    return messages if is_chat else None


def is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def is_zero(value: Any) -> bool:
    return isinstance(value, str | int | float) and re.fullmatch(r"0+([.,]0*)?", str(value).strip()) is not None


def is_partial_weight(value: Any) -> bool:
    try:
        return float(value) not in (0, 1)
    except (TypeError, ValueError):
        return False


@dataclass
class ChatReader:
    """Takes the turns of a chat from one record."""

    fields: Fields
    omissions: Omissions
    edition: int

    def messages(self, name: str, messages: list[Any]) -> list[Passage]:
        """The turns of a list in the field `name`."""
        turns = []
        for message in messages:
            if isinstance(message, dict) and tuple(message) in _USUAL_MESSAGES:  # nearly all are, and this is faster
                role, text = message.values()
                if isinstance(role, str) and isinstance(text, str) and role.strip() and text:
                    turns.append(Passage(clean(text), clean(role.strip())))
                    continue
            inner = replace(self, fields=self.fields.inner(name, message))
            if not is_message(message) and is_exchange(message):
                turns += inner.with_system(inner.answered(inner.question()))
            else:
                turns += inner._message(message)
        return turns

    def question(self) -> list[Passage]:
        """Read the question, with the turns that came before it."""
        turns = self._history()
        if not (names := self.fields.filled(QUESTION_FIELDS)):
            return turns
        value = self.fields.use(names[0])
        if messages := as_messages(value):
            return turns + self.messages(names[0], messages)
        details = (self.fields.take([name]) for name in DETAIL_FIELDS)
        return turns + _turn(USER, "\n\n".join(filter(None, map(as_text, [value, *details]))))

    def answered(self, turns: list[Passage]) -> list[Passage]:
        """Add the answer that the record holds in a field of its own."""
        if (rejected := self.fields.take(REJECTED_FIELDS)) is not None:
            self.omissions.count("Left out rejected answers", unpacked(rejected))
        ends_in_answer = bool(turns) and usual_name(turns[-1].role or "") == ASSISTANT
        wanted = CHOSEN_FIELDS if ends_in_answer else CHOSEN_FIELDS + ANSWER_FIELDS
        if not (names := self.fields.filled(wanted)):
            if turns and not ends_in_answer and self.fields.present(wanted):
                self.omissions.count("Left out messages without text")
            return turns
        value = self.fields.use(names[0])
        if messages := as_messages(value):
            return _joined(turns, self.messages(names[0], messages))
        reasoning = None if rejected else self.fields.take(REASONING_FIELDS)  # beside a pair, it is usually the judge's
        return _joined(turns, _turn(ASSISTANT, _with_reasoning(reasoning, as_text(value))))

    def with_system(self, turns: list[Passage]) -> list[Passage]:
        """Put the record's system prompt and its list of tools in a first turn."""
        if not (turns and self.fields.present(SYSTEM_FIELDS + TOOL_FIELDS)):
            return turns
        prompt = clean(as_text(self.fields.take(SYSTEM_FIELDS)))
        listed = map(unpacked, _listed(unpacked(self.fields.take(TOOL_FIELDS))))
        lines = [tool if isinstance(tool, str) else as_json(tool) for tool in listed]
        tools = clean("\n".join(["<tools>", *lines, "</tools>"])) if lines else ""
        if usual_name(turns[0].role or "") != SYSTEM:
            turns = [Passage("", SYSTEM), *turns]
        own = turns[0].text
        text = "\n\n".join(filter(None, [own, tools] if prompt in own else [prompt, own, tools]))
        return [turns[0]._replace(text=text), *turns[1:]] if text else turns[1:]

    def _history(self) -> list[Passage]:
        """Messages, or pairs of a question and its answer. Any other history is left unused."""
        for name in self.fields.filled(["history"]):
            history = unpacked(self.fields.record[name])
            if messages := as_messages(history):
                self.fields.use(name)
                return self.messages(name, messages)
            if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
                self.fields.use(name)
                said = (side for pair in history for side in zip((USER, ASSISTANT), pair, strict=True))
                return [turn for role, text in said for turn in _turn(role, as_text(text))]
        return []

    def _message(self, message: Any) -> list[Passage]:
        """Read a record that is one message. It gives no turn if it has no text."""
        fields = self.fields
        role = fields.take(ROLE_FIELDS)
        role = str(role) if type(role) is int else role
        if not (isinstance(role, str) and role.strip() and fields.present([*SAID_FIELDS, REFUSAL])):
            raise BadRecord(f"a message needs a role and content (or from and value), unlike {message!r:.80}. Fix it")
        text = _with_reasoning(fields.take(REASONING_FIELDS), self._content(fields, CONTENT_FIELDS))
        if not text and self.edition > 2:
            text = as_text(fields.take([REFUSAL]))
        calls = [call for name in fields.filled(CALL_FIELDS) for call in _listed(unpacked(fields.use(name)))]
        if not (text := "\n".join(filter(None, [text, *map(call_text, calls)]))):
            self.omissions.count("Left out messages without text")
            return []
        marks = [fields.use(name) for name in fields.filled(MARK_FIELDS + LATER_MARK_FIELDS * (self.edition > 2))]
        is_bad = any(is_false(mark) or is_zero(mark) for mark in marks)
        if is_bad:
            self.omissions.count("Masked turns that are marked as bad, so they are context and not trained on", text)
        elif any(map(is_partial_weight, marks)):
            self.omissions.count("Gave full weight to turns whose weight is neither 0 nor 1")
        return [(MarkedTurn if is_bad else Passage)(clean(text), clean(role.strip()))]

    def _content(self, fields: Fields, names: tuple[str, ...]) -> str:
        text = ""
        for name in fields.filled(names)[:1]:
            for part in _listed(fields.use(name)):
                addition = self._part(fields.inner(name, part)) if isinstance(part, dict) else as_text(part)
                is_call = isinstance(part, dict) and addition.startswith("<tool_call>")
                text += f"\n{addition}" if text and is_call else addition
        return text

    def _part(self, part: Fields) -> str:
        kind = plain_name(part.take(["type"]) or "")
        if kind in REASONING_FIELDS:
            return _with_reasoning(part.take(REASONING_FIELDS + CONTENT_FIELDS), "")
        if kind == REFUSAL and self.edition > 2:
            return self._content(part, (REFUSAL, *TEXT_PART_FIELDS))
        if kind in CALL_PARTS:
            whole = {name: part.use(name) for name in part.record if plain_name(name) != "type"}
            return call_text(unpacked(Fields(whole).take(CONTENT_FIELDS + CALL_PARTS) or whole))
        only_text = not kind and len(part.present(TEXT_PART_FIELDS)) == len(part.record)
        if kind == "tool_result" or kind.endswith("text") or part.filled(["text"]) or only_text:
            return self._content(part, TEXT_PART_FIELDS)
        if not kind and not _MEDIA.search(str([*part.record])):  # such as the object that a tool returned
            return as_json({name: part.use(name) for name in part.record})
        self.omissions.count("Left out message parts that are not text")
        return ""


def _turn(role: str, text: str) -> list[Passage]:
    return [Passage(clean(text), role)] if text else []


def _with_reasoning(reasoning: Any, answer: str) -> str:
    return f"<think>\n{as_text(reasoning)}\n</think>\n\n{answer}" if reasoning else answer


def call_text(call: Any) -> str:
    """Write a tool call as many published models do. Its id only pairs it with the result, as the order does too."""
    if isinstance(call, dict):
        inner = unpacked(Fields(call).take(["function"]))
        fields = Fields(inner if isinstance(inner, dict) else call)
        for name in fields.present(["id", "call_id", "type"]):
            fields.use(name)
        arguments = next(map(fields.use, fields.present(["arguments", "input", "args"])), None)
        whole = {"name": fields.take(["name"]), "arguments": unpacked(arguments), **dict(fields.unused())}
        # Arguments that came as text have only the nulls that were meant.
        call = as_json({key: part for key, part in whole.items() if part is not None}, isinstance(arguments, str))
    return f"<tool_call>\n{as_text(call)}\n</tool_call>"


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _joined(start: list[Passage], end: list[Passage]) -> list[Passage]:
    """A chosen answer often repeats the chat that leads up to it, and sometimes the chat already ends in it."""
    ours, theirs = ([(usual_name(turn.role or ""), turn.text) for turn in turns] for turns in (start, end))
    if set(ours) <= set(theirs):
        return end
    shared = max(size for size in range(min(len(ours), len(theirs)) + 1) if ours[len(ours) - size :] == theirs[:size])
    return start + end[shared:]
