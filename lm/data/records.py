"""Finds the text or the chat in one record."""

from collections.abc import Iterator, Sequence
from typing import Any

from lm.data.formats import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord, matching, parse_json
from lm.data.passages import Passage, plain_document

CHAT_FIELDS = ("messages", "conversations", "conversation")
DOCUMENT_FIELDS = ("text", *CHAT_FIELDS)
ROLE_FIELDS = ("role", "from", "speaker")
CONTENT_FIELDS = ("content", "value", "text")


def top_fields(text_field: str | None) -> Sequence[str]:
    """The fields of a record that may lead to its text."""
    return DOCUMENT_FIELDS if text_field is None else (text_field, text_field.partition(".")[0])


def record_passages(record: Any, text_field: str | None, left_out: list[str]) -> Iterator[Passage]:
    """The record's documents, usually one. What has no text to learn from is named in `left_out`."""
    if isinstance(record, dict):
        name = text_field or _usual_field(record)
        values = _follow(record, [name] if matching(record, [name]) else name.split("."), record)
    else:
        name, values = "", iter([record])
    for value in values:
        if isinstance(value, str) and name.strip().lower() in CHAT_FIELDS and value.startswith("[{"):
            value = parse_json(value)  # a chat in the cell of a table
        if isinstance(value, list):
            turns = [turn for message in value if (turn := _turn(message, left_out))]
            passages = [Passage(text, role, index == 0) for index, (role, text) in enumerate(turns)]
        elif value is None or isinstance(value, str):
            passages = list(plain_document([_clean(value or "")]))
        else:
            raise BadRecord(f"found {value!r:.60}, not text or a list of messages. {_choose(record)}")
        if not passages:
            left_out.append("records without text")
        yield from passages


def _usual_field(record: dict[str, Any]) -> str:
    names = matching(record, DOCUMENT_FIELDS)
    # A table that mixes plain text and chats has both columns, with one filled in each row.
    names = [name for name in names if record[name]] or names[:1]
    if len(names) != 1:
        raise BadRecord(f"cannot tell which field holds the text. {_choose(record)}")
    return names[0]


def _follow(value: Any, steps: list[str], record: dict[str, Any]) -> Iterator[Any]:
    """What a dotted name leads to; through a list, that is one value for each item."""
    if not steps or value is None:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _follow(item, steps, record)
    elif isinstance(value, dict) and (names := matching(value, steps[:1])):
        yield from _follow(value[steps[0] if steps[0] in value else names[0]], steps[1:], record)
    else:
        raise BadRecord(f"there is no field {steps[0]!r}. {_choose(record)}")


def _choose(record: Any) -> str:
    choices = ", ".join(_field_names(record)) if isinstance(record, dict) else ""
    return f"Set data.text_field= to one of: {choices:.500}" if choices else "Remove the record"


def _field_names(record: dict[str, Any], depth: int = 4) -> Iterator[str]:
    for name, value in record.items():
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, dict) and depth and not (isinstance(value, list) and matching(inner, ROLE_FIELDS)):
            yield from (f"{name}.{rest}" for rest in _field_names(inner, depth - 1))
        elif name:
            yield name


def _turn(message: Any, left_out: list[str]) -> tuple[str, str] | None:
    fields = message if isinstance(message, dict) else {}
    role, content = _first(fields, ROLE_FIELDS), _first(fields, CONTENT_FIELDS)
    has_content = content is not None or "tool_calls" in fields or matching(fields, CONTENT_FIELDS)
    if not (isinstance(role, str) and role.strip() and has_content):
        raise BadRecord(f"a message needs a role and content (or from and value), unlike {message!r:.80}. Fix it")
    if fields.get("tool_calls"):
        left_out.append("tool calls")
    texts = []
    for part in content if isinstance(content, list) else [content or ""]:
        text = part.get("text") if isinstance(part, dict) else part
        if isinstance(text, str):
            texts.append(text)
        else:
            left_out.append("message parts that are not text")
    if not any(texts):
        left_out.append("messages without text")
        return None
    return _clean(role.strip()), _clean("".join(texts))


def _first(message: dict[str, Any], wanted: Sequence[str]) -> Any:
    if (usual := message.get(wanted[0])) is not None:
        return usual
    return next((message[name] for name in matching(message, wanted) if message[name] is not None), None)


def _clean(text: str) -> str:
    """Line ends become what they are in a text file."""
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRecord(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"{text[error.start]!a} is half of a character, such as a cut emoji. Remove it") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
