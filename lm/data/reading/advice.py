"""What to tell the user about a record whose text lm cannot be sure of. It offers only what would work."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from lm.data.placeholders import EMAIL, PHONE, with_placeholders
from lm.data.reading.chats import ANSWER_FIELDS, DETAIL_FIELDS, QUESTION_FIELDS, as_messages, is_exchange, is_message
from lm.data.reading.fields import Fields, unpacked
from lm.data.reading.omissions import text_bytes_in

_UNWANTED = re.compile("reject|non.?prefer|negative|los(er|ing)|bad|wrong|incorrect|worse", re.IGNORECASE)
_SENTENCE = re.compile(r"(\S+ ){4}|\S+ .*[.!?]$|.*[。！？]")
_ACCOUNT = re.compile(r"(?i)(.*\.)?(user_?name|(global|full|real|first|display)_?name)$")


class _Field(NamedTuple):
    name: str  # dotted
    value: Any
    in_a_list: bool


def hint_for(record: Any, has_template: bool) -> str:
    fields = list(_fields(record)) if isinstance(record, dict) else []
    if not fields:
        return "Remove the record"
    if has_template:
        return f"data.template can use: {_listed(fields)}"
    if any(_SENTENCE.match(str(name)) for name in record):
        return "If this is a table, its header is missing. Add a first line that names the columns, such as: text"
    private = {name for name, value, _ in fields if with_placeholders(str(value)[:300], Counter()) in (EMAIL, PHONE)}
    wanted = [field for field in fields if not _UNWANTED.search(field.name) and field.name not in private]
    texts = [field for field in wanted if _is_prose(field.value)]
    is_wordy = any(_SENTENCE.match(field.value) for field in texts)
    if private and (not is_wordy or any(_ACCOUNT.match(field.name) for field in fields)):
        return "It looks like the details of an account. Give only the files that hold text or messages"
    readable = [
        field for field in wanted if _is_prose(field.value) or field.value in ("", None) or _is_chat(field.value)
    ]
    if not readable:
        return f"None of its fields holds text to train on: {_listed(fields)}"
    advice = f"Set data.text_field= to one of: {_listed(readable)}"
    if len(joinable := [field for field in texts if not field.in_a_list]) > 1:
        longest = sorted(joinable, key=lambda field: -text_bytes_in(field.value))[:2]
        joined = "\\n".join("{" + field.name + "}" for field in joinable if field in longest)
        if re.fullmatch(r"\{[^{}]{1,80}\}\\n\{[^{}]{1,80}\}", joined):
            advice += f". Or join fields: data.template={shlex.quote(joined)}"
    if len(texts) > 1:
        advice += ". If each is a message, also name who speaks with data.speaker_field"
    return advice


def text_beside_exchange(fields: Fields) -> str:
    """A warning about the files that take the place of {}."""
    question = dict.fromkeys([fields.filled(QUESTION_FIELDS)[0], *fields.present(DETAIL_FIELDS)])
    asked = "\\n".join("{" + name + "}" for name in question)
    template = f"<|role:user|>{asked}<|role:assistant|>{{{fields.filled(ANSWER_FIELDS)[0]}}}"
    return (
        "The field text is read as plain text, and not the question and answer beside it, in {}. "
        f"To train on those as a chat, remove that field, or set data.template={shlex.quote(template)}"
    )


def _listed(fields: list[_Field]) -> str:
    return f"{', '.join(shlex.quote(field.name) for field in fields):.500}"


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and unpacked(value) is value and text_bytes_in(value) > 0


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return bool(as_messages(value)) or (isinstance(first, dict) and is_exchange(Fields(first)))


def _fields(record: dict[str, Any], in_a_list: bool = False, depth: int = 4) -> Iterator[_Field]:
    for name, value in record.items():
        is_list = isinstance(value, list)
        inner = value[0] if is_list and value else value
        if isinstance(inner, dict) and depth and not ((is_list and is_message(inner)) or is_exchange(Fields(inner))):
            for field in _fields(inner, in_a_list or is_list, depth - 1):
                yield field._replace(name=f"{name}.{field.name}")
        elif name:
            yield _Field(name, value, in_a_list)
