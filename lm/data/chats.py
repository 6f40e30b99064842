"""Puts a chat together from the fields of a record: messages, a question and an answer, or a preference pair."""

from typing import Any

from lm.data.fields import Fields
from lm.data.messages import REASONING_FIELDS, SAID_FIELDS, is_message, read_message, tool_list, with_reasoning
from lm.data.omissions import Omissions
from lm.data.passages import Passage
from lm.data.speakers import ASSISTANT, SYSTEM, USER, usual_name
from lm.data.values import as_text, clean, unpacked

CHAT_FIELDS = ("messages", "conversations", "conversation")
QUESTION_FIELDS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "human", "user")
DETAIL_FIELDS = ("input", "context")  # they follow the question
ANSWER_FIELDS = ("output", "completion", "response", "solution", "answer", "target", "targets", "assistant", "gpt")
CHOSEN_FIELDS = ("chosen", "chosen_response")
REJECTED_FIELDS = ("rejected", "rejected_response")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
TOOL_FIELDS = ("tools", "functions")


def is_exchange(fields: Fields) -> bool:
    """Whether it has the fields of a question with its answer, or of a preference pair."""
    return bool(fields.present(CHOSEN_FIELDS) or (fields.present(QUESTION_FIELDS) and fields.present(ANSWER_FIELDS)))


def as_messages(value: Any) -> list[Any] | None:
    """None unless it is a message or a list of them, perhaps in the cell of a table."""
    value = unpacked(value)
    messages = value if isinstance(value, list) else [value]
    is_chat = messages and is_message(messages[0]) and Fields(messages[0]).present(SAID_FIELDS)
    return messages if is_chat else None


class ChatReader:
    def __init__(self, fields: Fields, omissions: Omissions, edition: int) -> None:
        self.fields, self.omissions, self.edition = fields, omissions, edition

    def messages(self, name: str, messages: list[Any]) -> list[Passage]:
        """The turns of a list in the field `name`."""
        turns: list[Passage] = []
        for message in messages:
            if isinstance(message, dict) and not is_message(message) and is_exchange(Fields(message)):
                inner = ChatReader(self.fields.inner(name, message), self.omissions, self.edition)
                turns += inner.with_system(inner.answered(inner.question()))
            elif turn := read_message(message, name, self.fields, self.omissions, self.edition):
                turns.append(turn)
        return turns

    def question(self) -> list[Passage]:
        """With the turns that came before it."""
        turns = self._history()
        if not (names := self.fields.filled(QUESTION_FIELDS)):
            return turns
        value = self.fields.use(names[0])
        if messages := as_messages(value):
            return turns + self.messages(names[0], messages)
        details = (self.fields.take([name]) for name in DETAIL_FIELDS)
        return turns + self._turn(USER, "\n\n".join(filter(None, map(as_text, [value, *details]))))

    def answered(self, turns: list[Passage]) -> list[Passage]:
        """With the answer that the record holds in a field of its own."""
        if (rejected := self.fields.take(REJECTED_FIELDS)) is not None:
            self.omissions.count("Left out rejected answers", unpacked(rejected))
        ends_in_answer = bool(turns) and usual_name(turns[-1].role or "") == ASSISTANT
        wanted = CHOSEN_FIELDS if ends_in_answer else CHOSEN_FIELDS + ANSWER_FIELDS
        if not (names := self.fields.filled(wanted)):
            if turns and not ends_in_answer and self.fields.present(wanted):
                self.omissions.count("Left out messages without text")
            return turns
        value = self.fields.use(names[0])
        if not (messages := as_messages(value)):
            # Beside a preference pair, reasoning is usually the judge's.
            reasoning = None if rejected else self.fields.take(REASONING_FIELDS)
            answer = self._turn(ASSISTANT, with_reasoning(reasoning, as_text(value)))
        else:
            answer = self.messages(names[0], messages)
        return _joined(turns, answer)

    def with_system(self, turns: list[Passage]) -> list[Passage]:
        """With the record's system prompt and its list of tools in a first turn."""
        if not (turns and self.fields.present(SYSTEM_FIELDS + TOOL_FIELDS)):
            return turns
        prompt, tools = clean(as_text(self.fields.take(SYSTEM_FIELDS))), clean(tool_list(self.fields.take(TOOL_FIELDS)))
        if usual_name(turns[0].role or "") != SYSTEM:
            turns = [Passage("", SYSTEM), *turns]
        own = turns[0].text
        text = "\n\n".join(filter(None, [prompt * (prompt not in own), own, tools]))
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
                return [turn for role, text in said for turn in self._turn(role, as_text(text))]
        return []

    def _turn(self, role: str, text: str) -> list[Passage]:
        return [Passage(clean(text), role)] if text else []


def _joined(start: list[Passage], end: list[Passage]) -> list[Passage]:
    """A chosen answer often repeats the chat that leads up to it, and sometimes the chat already ends in it."""
    ours, theirs = ([(usual_name(turn.role or ""), turn.text) for turn in turns] for turns in (start, end))
    if set(ours) <= set(theirs):
        return end
    shared = next(
        size for size in range(min(len(ours), len(theirs)), -1, -1) if ours[len(ours) - size :] == theirs[:size]
    )
    return start + end[shared:]
