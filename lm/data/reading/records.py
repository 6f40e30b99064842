"""Finds the text or the chat in one record, and accounts for the rest. If it finds none, it gives a hint."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from shlex import quote
from typing import Any

from lm.data.config import DataConfig
from lm.data.placeholders import EMAIL, PHONE, with_placeholders
from lm.data.reading.chats import (
    ANSWER_FIELDS,
    CHAT_FIELDS,
    CHOSEN_FIELDS,
    DETAIL_FIELDS,
    QUESTION_FIELDS,
    RECORD_FIELDS,
    ChatReader,
    as_messages,
    is_exchange,
    is_false,
    is_message,
    is_partial_weight,
    is_zero,
)
from lm.data.reading.omissions import Omissions, text_bytes_in
from lm.data.reading.parsing import BadRecord, Fields, NoSuchField, Template, as_text, clean, plain_name, unpacked
from lm.data.reading.passages import Passage, plain_document, plain_documents
from lm.errors import UserError
from lm.keys import flatten

DOCUMENT_FIELDS = ("text", *CHAT_FIELDS)
LABEL_FIELDS = ("label", "kto_tag")  # false marks the answer as bad
WEIGHT_FIELD = "loss_weight"
KNOWN_FIELDS = (*DOCUMENT_FIELDS, *LABEL_FIELDS, WEIGHT_FIELD, *RECORD_FIELDS)

OTHER_NAMES = {
    **dict.fromkeys(["chosen_messages", "chosen_conversation", "preferred_output"], "chosen"),
    **dict.fromkeys(["rejected_messages", "rejected_conversation", "non_preferred_output"], "rejected"),
}

CHATML_TURN = re.compile(r"<\|im_start\|>(\w+)\n((?:(?!<\|im_).)*+)<\|im_end\|>", re.DOTALL)

Document = str | list[Passage]  # plain text, or the turns of a chat


class RecordReader:
    """Reads the fields that the settings ask for, or else the usual ones."""

    def __init__(self, config: DataConfig, omissions: Omissions, edition: int) -> None:
        self.edition = edition
        self.omissions = omissions
        self.text_field = config.text_field
        self.template = Template(config.template) if config.template else None
        self.plain_text = plain_documents if edition > 3 else plain_document
        self._asked_for = config.asked_fields
        for role in self.template.roles if self.template and edition > 2 else ():
            if field := re.search(r"\{([^{}]+)\}", role):
                raise UserError(
                    f"data.template cannot take a speaker from a field, as in <|role:{role}|>. For a log with one "
                    f"message to a row, leave it out and set data.speaker_field={quote(field[1])}."
                )
        self._wanted = {*KNOWN_FIELDS, *OTHER_NAMES, *chain(*map(_first_steps, self._asked_for))}

    def is_wanted(self, name: str) -> bool:
        return plain_name(name) in self._wanted

    def finds_text(self, names: Iterable[str]) -> bool:
        """Tell whether it would find text in a record with these fields."""
        record = self._respelt(dict.fromkeys(names))
        if not self._asked_for:
            return _has_usual_shape(record)
        return all(map(Fields(record).present, map(_first_steps, self._asked_for)))

    def passages(self, record: Any) -> Iterator[Passage]:
        """The record's documents, usually one."""
        record = self._respelt(record)
        fields = Fields(record)
        try:
            documents = self._documents(record, fields)
        except NoSuchField as error:
            raise BadRecord(f"{error}. {hint_for(fields.record, bool(self.template))}") from error
        if self._is_marked_bad(fields, documents):
            return
        is_chat_as_text = not self._asked_for and all(map(fields.filled, (["text"], QUESTION_FIELDS, ANSWER_FIELDS)))
        if is_chat_as_text:
            self.omissions.warn(text_beside_exchange(fields), self.omissions.file.path)
        for name, value in fields.unused():
            is_repeated = isinstance(value, str) and len(documents) == 1 and _holds(documents[0], value)
            if is_chat_as_text or not is_repeated:
                self.omissions.unused(name, unpacked(value))
        for document in documents:
            if isinstance(document, str) and self.edition > 3 and not CHATML_TURN.sub("", document).strip():
                document = [Passage(text, role) for role, text in CHATML_TURN.findall(document) if text]
            if isinstance(document, str):
                passages = list(self.plain_text([document]))
            else:
                passages = document and [document[0]._replace(opens_document=True), *document[1:]]
            if not passages:
                self.omissions.count("Left out records without text")
            yield from passages

    def _respelt(self, record: Any) -> Any:
        """Use the usual names for a preference pair, and add the commas that NumPy leaves out of a list."""
        if self.edition < 3 or not isinstance(record, dict):
            return record
        for name, value in record.items():
            if isinstance(value, str) and value.startswith("[{'") and "}\n {" in value:
                record = record | {name: value.replace("}\n {", "}, {")}
        if self._asked_for or not (fields := Fields(record)).present(OTHER_NAMES):
            return record
        if isinstance(request := unpacked(fields.take(["input"])), dict) and "messages" in request:
            record = {name: value for name, value in record.items() if plain_name(name) != "input"} | request
        if fields.filled(CHOSEN_FIELDS):
            return record
        return {OTHER_NAMES.get(plain_name(name), name): value for name, value in record.items()}

    def _documents(self, record: Any, fields: Fields) -> list[Document]:
        if record is None:
            return [""]
        if self.template:
            if self.edition > 2:
                _require_one_field_of_a_list(record, self.template.fields)
            given = {name: clean("\n".join(map(as_text, fields.follow(name)))) for name in self._asked_for}
            if not "".join(given.values()).strip():
                return [""]
            texts: list[Any] = self.template.fill(given)
            turns = [Passage(text, role) for role, text in zip(self.template.roles, texts, strict=False) if text]
            return [turns] if self.template.roles else texts
        if not isinstance(record, dict):
            return self._documents_in(record, "", fields)
        if self.text_field is None:
            return [self._usual_document(fields)]
        values = list(fields.follow(self.text_field))
        return [document for value in values for document in self._documents_in(value, self.text_field, fields)]

    def _usual_document(self, fields: Fields) -> Document:
        # A table that mixes shapes has the columns of them all, with some filled in each row.
        names = fields.filled(DOCUMENT_FIELDS)
        if len(names) > 1 or not (names or _has_usual_shape(fields.record)):
            raise NoSuchField("lm cannot tell which field holds the text")
        if names:
            return self._document(fields.use(names[0]), names[0], fields)
        if not is_exchange(fields.record):
            return ""
        chat = ChatReader(fields, self.omissions, self.edition)
        chosen = [fields.record[name] for name in fields.filled(CHOSEN_FIELDS)]
        turns = chat.answered(question := chat.question())
        if turns and chosen and not question and not as_messages(chosen[0]):
            return turns[0].text  # a whole transcript, whose speakers are spelt out
        if turns and not (question or chosen):
            self.omissions.count("Kept answers whose question is empty")
        return chat.with_system(turns)

    def _documents_in(self, value: Any, name: str, fields: Fields) -> list[Document]:
        """A field may hold whole records, as in {"data": [...]}."""
        items = value if isinstance(value, list) and name else [value]
        are_records = all(isinstance(item, dict) and not is_message(item) for item in items)
        if items and are_records and plain_name(name) not in CHAT_FIELDS and _has_usual_shape(items[0]):
            records = [fields.inner(name, item) for item in items]
            read = [(inner, self._usual_document(inner)) for inner in records]
            return [document for inner, document in read if not self._is_marked_bad(inner, [document])]
        return [self._document(value, name, fields)]

    def _document(self, value: Any, name: str, fields: Fields) -> Document:
        is_chat_field = plain_name(name) in CHAT_FIELDS
        messages = unpacked(value, required=is_chat_field)
        if isinstance(value, str) and not (is_chat_field or as_messages(messages)):
            return clean(value)
        if isinstance(messages, list) and not any(isinstance(message, str) for message in messages[:1]):
            chat = ChatReader(fields, self.omissions, self.edition)
            turns = chat.messages(name, messages)
            return chat.with_system(chat.answered(turns) if is_chat_field else turns)
        if isinstance(value, dict | list | tuple | bytes | bool):
            raise NoSuchField(f"found {value!r:.60}, not text or a list of messages")
        if is_chat_field and value:
            self.omissions.count(f"Read {name} as plain text where it holds no list of messages")
        return clean(as_text(value))

    def _is_marked_bad(self, fields: Fields, documents: list[Document]) -> bool:
        """On plain text a label names a class, such as "not spam", and 0 may do so on any row."""
        weight = fields.take([WEIGHT_FIELD]) if self.edition > 2 else None
        if is_zero(weight):
            self.omissions.count("Left out rows whose loss_weight is 0")
            return True
        if is_partial_weight(weight):
            self.omissions.count("Gave full weight to rows whose loss_weight is neither 0 nor 1")
        if (label := fields.take(LABEL_FIELDS)) is None:
            return False
        has_answer = list in map(type, documents) or fields.present(CHAT_FIELDS) or is_exchange(fields.record)
        if has_answer and is_false(label):
            self.omissions.count("Left out rows that are marked as bad (label: false)")
            return True
        if is_false(label):
            self.omissions.count("Kept texts with label: false, which marks only an answer as bad")
        elif has_answer and is_zero(label):
            self.omissions.count("Kept rows with label: 0, since only label: false marks an answer as bad")
        self.omissions.unused(fields.prefix + fields.filled(LABEL_FIELDS)[0], label)
        return False


def _require_one_field_of_a_list(record: Any, names: list[str]) -> None:
    """Refuse two fields of one list's items. A template would give all values of one, and then all of the other."""
    leading: dict[int, str] = {}
    for name in dict.fromkeys(names):
        value = record
        for step in name.split(".")[:-1]:
            value = Fields(value).take([plain_name(step)])
            if isinstance(value, list) and len(value) > 1 and (other := leading.setdefault(id(value), name)) != name:
                raise BadRecord(
                    f"data.template cannot pair {other} with {name}, which are in the items of one list. If those "
                    "are messages, leave it out and set "
                    f"data.speaker_field={quote(other)} data.text_field={quote(name)}"
                )


def _first_steps(dotted: str) -> list[str]:
    """A dotted name is that of a field, or leads into one."""
    return [plain_name(dotted), plain_name(dotted.partition(".")[0])]


def _has_usual_shape(record: Any) -> bool:
    return bool(Fields(record).present(DOCUMENT_FIELDS)) or is_exchange(record)


def _holds(document: Document, text: str) -> bool:
    """Many sets have a field that repeats a part of the text, such as the first question."""
    return text in document if isinstance(document, str) else any(text in turn.text for turn in document)


_UNWANTED = re.compile("reject|non.?prefer|negative|los(er|ing)|bad|wrong|incorrect|worse", re.IGNORECASE)
_SENTENCE = re.compile(r"(\S+ ){4}|\S+ .*[.!?]$|.*[。！？]")
_ACCOUNT = re.compile(r"(?i)(.*\.)?(user_?name|(global|full|real|first|display)_?name)$")


def hint_for(record: dict[str, Any], has_template: bool) -> str:
    """Say how to read a record in which lm finds no text. It never offers private details or rejected answers."""
    fields = dict(_leaves(record))
    if not fields:
        return "Remove the record"
    if has_template:
        return f"data.template can use: {_listed(fields)}"
    if any(_SENTENCE.match(str(name)) for name in record):
        return "If this is a table, its header is missing. Add a first line that names the columns, such as: text"
    private = {name for name, value in fields.items() if with_placeholders(str(value)[:300]) in (EMAIL, PHONE)}
    wanted = {name: value for name, value in fields.items() if not _UNWANTED.search(name) and name not in private}
    texts = {name: value for name, value in wanted.items() if isinstance(unpacked(value), str) and text_bytes_in(value)}
    if private and (not any(map(_SENTENCE.match, texts.values())) or any(map(_ACCOUNT.match, fields))):
        return "It looks like the details of an account. Give only the files that hold text or messages"
    readable = [
        name
        for name, value in wanted.items()
        if name in texts or value in ("", None) or as_messages(value) or is_exchange(_first(value))
    ]
    if not readable:
        return f"None of its fields holds text to train on: {_listed(fields)}"
    advice = f"Set data.text_field= to one of: {_listed(readable)}"
    joinable = [name for name in flatten(record) if name in texts and re.fullmatch("[^{}]{1,80}", name)]  # in no list
    if len(joinable) > 1:
        longest = sorted(joinable, key=lambda name: -len(texts[name]))[:2]
        joined = "\\n".join("{" + name + "}" for name in joinable if name in longest)
        advice += f". Or join fields: data.template={quote(joined)}"
    if len(texts) > 1:
        advice += ". If each is a message, also name who speaks with data.speaker_field"
    return advice


def text_beside_exchange(fields: Fields) -> str:
    """Word the warning for a record with both a text and a question. The files' names take the place of {}."""
    question = dict.fromkeys([fields.filled(QUESTION_FIELDS)[0], *fields.present(DETAIL_FIELDS)])
    asked = "\\n".join("{" + name + "}" for name in question)
    template = f"<|role:user|>{asked}<|role:assistant|>{{{fields.filled(ANSWER_FIELDS)[0]}}}"
    return (
        "The field text is read as plain text, and not the question and answer beside it, in {}. "
        f"To train on those as a chat, remove that field, or set data.template={quote(template)}"
    )


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(map(quote, names)):.500}"


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _leaves(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Give the fields by dotted name. The first item stands for its list, and a chat is not looked into."""
    for name, value in record.items():
        inner = _first(value)
        is_chat = (inner is not value and is_message(inner)) or is_exchange(inner)
        if isinstance(inner, dict) and prefix.count(".") < 4 and not is_chat:
            yield from _leaves(inner, f"{prefix}{name}.")
        elif name:
            yield f"{prefix}{name}", value
