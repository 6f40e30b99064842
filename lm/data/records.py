"""Finds the text or the chat in one record."""

from collections.abc import Iterator, Sequence
from typing import Any

from lm.data.formats import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord
from lm.data.passages import Passage, plain_document

DOCUMENT_FIELDS = ("text", "messages", "conversations", "conversation")
ROLE_FIELDS = ("role", "from", "speaker")
CONTENT_FIELDS = ("content", "value", "text")


def record_passages(record: Any, text_field: str | None, left_out: list[str]) -> list[Passage]:
    """One document. What has no text to learn from is named in `left_out`."""
    value = _select(record, text_field) if isinstance(record, dict) else record
    if isinstance(value, list):
        turns = [turn for message in value for turn in _turn(message, left_out)]
        passages = [Passage(text, role, index == 0) for index, (role, text) in enumerate(turns)]
    elif isinstance(value, str | None):
        passages = list(plain_document([_clean(value or "")]))
    else:
        raise BadRecord(f"found {value!r:.60}, not text or a list of messages. Choose a field with data.text_field=")
    if not passages:
        left_out.append("records without text")
    return passages


def _select(record: dict[str, Any], text_field: str | None) -> Any:
    if text_field is None:
        names = _matching(record, DOCUMENT_FIELDS)
        # A table that mixes plain text and chats has both columns, with one filled in each row.
        if len(names := [name for name in names if record[name]] or names[:1]) == 1:
            return record[names[0]]
        raise BadRecord(f"cannot tell which field holds the text. {_choose(record)}")
    value: Any = record
    for step in [text_field] if _matching(record, [text_field]) else text_field.split("."):
        if value is None:
            return None
        if not isinstance(value, dict) or not (names := _matching(value, [step])):
            raise BadRecord(f"there is no field {text_field!r}. {_choose(record)}")
        value = value[step if step in value else names[0]]
    return value


def _matching(record: dict[str, Any], wanted: Sequence[str]) -> list[str]:
    return [name for word in wanted for name in record if name.strip().lower() == word.lower()]


def _choose(record: dict[str, Any]) -> str:
    choices = ", ".join(_field_names(record))
    return f"Set data.text_field= to one of: {choices:.500}" if choices else "Remove the record"


def _field_names(record: dict[str, Any], depth: int = 4) -> Iterator[str]:
    for name, value in record.items():
        if isinstance(value, dict) and depth:
            yield from (f"{name}.{inner}" for inner in _field_names(value, depth - 1))
        else:
            yield name


def _turn(message: Any, left_out: list[str]) -> Iterator[tuple[str, str]]:
    fields = message if isinstance(message, dict) else {}
    role, content = _first(fields, ROLE_FIELDS), _first(fields, CONTENT_FIELDS)
    if fields.get("tool_calls"):
        left_out.append("tool calls")
    if (
        not isinstance(role, str)
        or not role.strip()
        or not (_matching(fields, CONTENT_FIELDS) or "tool_calls" in fields)
    ):
        raise BadRecord(f"a message needs a role and content (or from and value), unlike {message!r:.80}. Fix it")
    texts = []
    for part in content if isinstance(content, list) else [content or ""]:
        text = part.get("text") if isinstance(part, dict) else part
        if isinstance(text, str):
            texts.append(text)
        else:
            left_out.append("message parts that are not text")
    if text := "".join(texts):
        yield _clean(role.strip()), _clean(text)
    else:
        left_out.append("messages without text")


def _first(message: dict[str, Any], wanted: Sequence[str]) -> Any:
    if (usual := message.get(wanted[0])) is not None:
        return usual
    return next((message[name] for name in _matching(message, wanted) if message[name] is not None), None)


def _clean(text: str) -> str:
    """Line ends become what they are in a text file."""
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRecord(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"{text[error.start]!a} is half of a character, such as a cut emoji. Remove it") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
