"""Turns a message, with its parts, reasoning and tool calls, into the text of one turn."""

from typing import Any

from lm.data.fields import Fields, plain_name
from lm.data.formats import BadRecord
from lm.data.omissions import Omissions
from lm.data.passages import MarkedTurn, Passage
from lm.data.values import as_json, as_text, clean, is_false, is_partial_weight, is_zero, unpacked

ROLE_FIELDS = ("role", "from", "speaker")
CONTENT_FIELDS = ("content", "value", "text", "parts")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CALL_FIELDS = ("tool_calls", "function_call")
SAID_FIELDS = CONTENT_FIELDS + REASONING_FIELDS + CALL_FIELDS
# By the reader's edition: false or 0 in one of these marks the turn as bad.
_MARK_FIELDS = ("weight", "train", "training", "loss", "label")
MARK_FIELDS = {2: _MARK_FIELDS, 3: (*_MARK_FIELDS, "loss_weight", "loss_mask", "loss_scale", "trainable")}
TEXT_PART_FIELDS = ("text", "value", "content")
CALL_PARTS = ("tool_use", "tool_call", "function_call")
_USUAL_MESSAGES = {("role", "content"), ("from", "value")}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(plain_name(name) in ROLE_FIELDS for name in value)


def read_message(message: Any, field: str, record: Fields, omissions: Omissions, edition: int) -> Passage | None:
    """`message` is in the record's `field`. None if it has no text."""
    if isinstance(message, dict) and tuple(message) in _USUAL_MESSAGES:  # nearly all are, and this is much faster
        role, text = message.values()
        if isinstance(role, str) and isinstance(text, str) and role.strip() and text:
            return Passage(clean(text), clean(role.strip()))
    fields = record.inner(field, message if isinstance(message, dict) else {})
    role = fields.take(ROLE_FIELDS)
    role = str(role) if type(role) is int else role
    if not (isinstance(role, str) and role.strip() and fields.present(SAID_FIELDS)):
        raise BadRecord(f"a message needs a role and content (or from and value), unlike {message!r:.80}. Fix it")
    text = with_reasoning(fields.take(REASONING_FIELDS), _content(fields, CONTENT_FIELDS, omissions))
    calls = [call for name in fields.filled(CALL_FIELDS) for call in _listed(unpacked(fields.use(name)))]
    if not (text := "\n".join(filter(None, [text, *map(_call, calls)]))):
        omissions.count("Left out messages without text")
        return None
    marks = [fields.use(name) for name in fields.filled(MARK_FIELDS[edition])]
    if any(is_false(mark) or is_zero(mark) for mark in marks):
        omissions.count("Masked turns that are marked as bad, so they are context and not trained on", text)
        return MarkedTurn(clean(text), clean(role.strip()))
    if any(map(is_partial_weight, marks)):
        omissions.count("Gave full weight to turns with another, since lm only tells 0 from the rest")
    return Passage(clean(text), clean(role.strip()))


def with_reasoning(reasoning: Any, answer: str) -> str:
    return f"<think>\n{as_text(reasoning)}\n</think>\n\n{answer}" if reasoning else answer


def tool_list(tools: Any) -> str:
    lines = [tool if isinstance(tool, str) else as_json(tool) for tool in map(unpacked, _listed(unpacked(tools)))]
    return "\n".join(["<tools>", *lines, "</tools>"]) if lines else ""


def _content(fields: Fields, names: tuple[str, ...], omissions: Omissions) -> str:
    if not (filled := fields.filled(names)):
        return ""
    text = ""
    for part in _listed(fields.use(filled[0])):
        inner = fields.inner(filled[0], part) if isinstance(part, dict) else None
        piece = _part(inner, omissions) if inner else as_text(part)
        text += "\n" * (bool(text) and inner is not None and piece.startswith("<tool_call>")) + piece
    return text


def _part(part: Fields, omissions: Omissions) -> str:
    kind = plain_name(part.take(["type"]) or "")
    if kind in REASONING_FIELDS:
        return with_reasoning(part.take(REASONING_FIELDS + CONTENT_FIELDS), "")
    if kind in CALL_PARTS:
        whole = {name: part.use(name) for name in part.record if plain_name(name) != "type"}
        return _call(unpacked(Fields(whole).take(CONTENT_FIELDS + CALL_PARTS) or whole))
    only_text = not kind and len(part.present(TEXT_PART_FIELDS)) == len(part.record)
    if kind == "tool_result" or kind.endswith("text") or part.filled(["text"]) or only_text:
        return _content(part, TEXT_PART_FIELDS, omissions)
    if not kind and not any(map(_is_media, part.record)):  # such as the object that a tool returned
        return as_json({name: part.use(name) for name in part.record})
    omissions.count("Left out message parts that are not text")
    return ""


def _is_media(name: object) -> bool:
    return any(word in plain_name(name) for word in ("image", "audio", "video", "inline", "file_data", "filedata"))


def _call(call: Any) -> str:
    """As many published models write one. Its id only pairs it with the result, which the order does too."""
    if isinstance(call, dict):
        inner = unpacked(Fields(call).take(["function"]))
        fields = Fields(inner if isinstance(inner, dict) else call)
        for name in fields.present(["id", "call_id", "type"]):
            fields.use(name)
        given = fields.present(["arguments", "input", "args"])
        name, arguments = fields.take(["name"]), fields.use(given[0]) if given else None
        whole = {"name": name, "arguments": unpacked(arguments), **dict(fields.unused())}
        # Arguments that came as text have only the nulls that were meant.
        call = as_json({key: part for key, part in whole.items() if part is not None}, isinstance(arguments, str))
    return f"<tool_call>\n{as_text(call)}\n</tool_call>"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
