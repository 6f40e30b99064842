"""The exports that come as JSON or CSV. A new one is a function, and a case in `find_export`."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm.data.reading.logs.messages import DISCORD_NOTICE, NOTICES, Entry, LeftOut, Log, LogFile, Message
from lm.data.reading.logs.rows import Row, person_in, text_in
from lm.data.reading.parsing import BadRecord, parse_json, plain_name
from lm.data.speakers import ASSISTANT, SOMEONE, USER, usual_name

TELEGRAM_DATES = "date", "date_unixtime"
TELEGRAM_SENDERS = "from", "from_id", "actor", "action"
SLACK_SPEECH = None, "thread_broadcast", "file_share", "me_message", "bot_message"
SLACK_MARKUP = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")
SLACK_UPLOAD = re.compile(r"(?:<@[^<>]+> )?(?:uploaded|shared|mentioned) an? [^<>]+: <[^<>]*>(?: and commented: )?")
META_MEDIA = "photos", "videos", "audio_files", "files", "gifs", "sticker", "share", "media"
META_NOTICE = re.compile(
    r"(.{1,60} )?([Rr]eacted \S{1,12} to your message|[Ll]iked a message|sent an attachment\.|unsent a message\.?"
    r"|(missed|started|joined) (a|an|the|your) (\w+ )?(call|chat)( from .{1,60})?\.?|(left|created) the group\.?"
    r"|(added|removed) .{1,60} (to|from) the group\.|named the group .*+|changed the (group photo|theme).*+"
    r"|set (the|your|his|her|their) (own )?nickname .*+)\s*|You are now connected on Messenger\.?"
)
CHATGPT_MARKUP = re.compile("\ue200([^\ue200\ue201]*)\ue201")
CHATGPT_CITATION = re.compile(
    r"【[^【】†]{0,40}†[^【】]{0,200}】|:contentReference\[oaicite:\d+\]\{index=\d+\}|[\ue203\ue204\ue206]"
)
HIDDEN = "Left out hidden messages, and those to and from tools"


def _discord(row: Row, log: LogFile) -> Iterator[Entry]:
    author = row["author"]
    for person in author, *row.get("mentions", ()):
        log.names[str(person.get("id"))] = person.get("nickname") or person["name"]
    text = row["content"] or ""
    is_bot = bool(author.get("isBot"))
    answers_a_command = is_bot and row["type"] in ("20", "23")
    if plain_name(row["type"]) not in ("default", "reply") and not answers_a_command:
        yield LeftOut(NOTICES, text)
    else:
        channel = ("Discord", found["id"]) if (found := log.header.get("channel")) else None
        has_attachment = bool(row.get("attachments") or row.get("stickers"))
        speaker = author.get("nickname") or author["name"]
        person = person_in("Discord", author.get("id"))
        yield Message(speaker, text, row["timestamp"], channel, has_attachment, person, is_bot)


def _discord_table(row: Row, log: LogFile) -> Iterator[Entry]:
    row = _in_lower_case(row)
    log.names[row["authorid"]] = row["author"]
    if DISCORD_NOTICE.fullmatch(text := row.get("content") or ""):
        yield LeftOut(NOTICES, text)
    else:
        person = person_in("Discord", row["authorid"])
        yield Message(row["author"], text, row["date"], None, bool(row.get("attachments")), person)


def _discord_package(row: Row, log: LogFile) -> Iterator[Entry]:
    row = _in_lower_case(row)
    if "owner" not in log.header:
        roots = _discord_package_folders(log)
        folders = ["*"] if log.edition > 3 else ["account", "Account"]
        accounts = (log.json_at(root / folder / "user.json") for root in roots for folder in folders)
        account: Row = next(filter(None, accounts), {})
        log.header["owner"] = account.get("global_name") or account.get("username") or "me"
    yield Message(log.header["owner"], row.get("contents") or "", row["timestamp"], None, bool(row.get("attachments")))


def _discord_package_folders(log: LogFile) -> list[Path]:
    """Discord names the folders in the user's language, but not the files."""
    messages = log.path.parent.parent
    if messages.name.lower() == "messages":
        return [messages.parent]
    if not log.json_at(log.path.with_name("channel.json")):
        return []
    signs = messages / "index.json", messages.parent / "*" / "user.json"
    return [messages.parent if log.edition > 3 and any(map(log.json_at, signs)) else log.path.parent]


def _telegram(row: Row, log: LogFile) -> Iterator[Entry]:
    chat = log.header
    topics = chat.setdefault("topics", {})  # in a forum: by the id of a message, the one that opened its topic
    if row.get("action") == "topic_created":
        topics[row["id"]] = row["id"]
    elif topic := topics.get(row.get("reply_to_message_id")):
        topics[row["id"]] = topic
    text = text_in(row.get("text") or "", "text")
    if row["type"] != "message":
        yield LeftOut(NOTICES, text)
    elif "forwarded_from" in row:
        yield LeftOut("Left out forwarded messages", text)
    else:
        channel = "Telegram", chat.get("id") or (log.path, chat.get("number")), topics.get(row.get("id"))
        time = row.get("date_unixtime") or row["date"]
        person = person_in("Telegram", row.get("from_id"))
        is_the_chats_bot = chat.get("type") == "bot_chat" and row.get("from_id") == f"user{chat.get('id')}"
        is_bot = bool(row.get("via_bot")) or is_the_chats_bot
        yield Message(row.get("from") or SOMEONE, text, time, channel, "photo" in row or "file" in row, person, is_bot)


def _slack(row: Row, log: LogFile) -> Iterator[Entry]:
    def name(person: Row) -> str | None:
        profile = person.get("profile", person)
        return profile.get("display_name") or profile.get("real_name") or person.get("real_name") or person.get("name")

    def unmarked(found: re.Match[str]) -> str:
        target, label = found.groups()
        if target.startswith("@"):
            return "@" + (log.names.get(target[1:]) or label or SOMEONE)
        if target.startswith(("#", "!")):
            return ("#" if target[0] == "#" else "@") + (label or target[1:]).lstrip("@")
        if not label or label == re.sub("^[a-z]+:/*", "", target):
            return target.removeprefix("mailto:").removeprefix("tel:")
        return label if log.config.placeholders else f"{label} ({target})"

    if "bots" not in log.header:
        users = log.json_at(log.path.parent.parent / "users.json") or []
        log.header["bots"] = {"USLACKBOT", *(user["id"] for user in users if user.get("is_bot"))}
        if users and users[-1]["id"] not in log.names:
            log.names.update({user["id"]: name(user) or user["id"] for user in users})
    if log.edition > 3 and row.get("subtype") == "file_comment":
        row = {"ts": row["ts"], "user": row["comment"].get("user"), "text": row["comment"].get("comment")}
    text = row.get("text") or ""
    # Until 2018 Slack wrote a sentence about each upload, before what its sender said.
    upload = log.edition > 3 and row.get("subtype") == "file_share" and SLACK_UPLOAD.match(text)
    text = html.unescape(SLACK_MARKUP.sub(unmarked, text[upload.end() :] if upload else text))
    user = row.get("user") or SOMEONE
    if row.get("subtype") not in SLACK_SPEECH:
        yield LeftOut(NOTICES, text)
    else:
        is_bot = bool(row.get("subtype") == "bot_message" or row.get("bot_id") or user in log.header["bots"])
        speaker = log.names.get(user) or name(row.get("user_profile") or {}) or (is_bot and row.get("username")) or user
        is_one_day = re.fullmatch(r"\d{4}-\d\d-\d\d", log.path.stem)
        channel = log.path.parent if is_one_day else log.path, row.get("channel"), row.get("thread_ts")
        person = person_in("Slack", row.get("user"))
        yield Message(speaker, text, row["ts"], channel, bool(upload or row.get("files")), person, is_bot)


def _slack_folders(log: LogFile) -> list[Path]:
    root = log.path.parent.parent
    return [root] if any(log.json_at(root / name) is not None for name in ("users.json", "channels.json")) else []


def _meta(row: Row, log: LogFile) -> Iterator[Entry]:
    text = _as_utf8(row.get("content") or row.get("text") or "")
    is_event = row.get("type") in ("Call", "Subscribe", "Unsubscribe", "placeholder") or "call_duration" in row
    speaker = _as_utf8(row.get("sender_name") or row.get("senderName") or SOMEONE)
    # Someone may write "I missed the call" themselves.
    is_in_own_words = log.edition > 3 and re.match(r"(?i)(.{0,40} )?(I|we|just|sorry),? |(missed|left|joined) ", text)
    if is_event or row.get("is_unsent") or row.get("isUnsent") or (META_NOTICE.fullmatch(text) and not is_in_own_words):
        yield LeftOut(NOTICES, text)
    else:
        is_a_part = re.fullmatch(r"message_\d+", log.path.stem)
        channel = (log.path.parent, str(log.header.get("participants"))) if is_a_part else None
        yield Message(
            speaker, text, row.get("timestamp_ms") or row["timestamp"], channel, any(map(row.get, META_MEDIA))
        )


def _as_utf8(text: str) -> str:
    """Meta writes each byte of UTF-8 as a character."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text


def _meta_folders(log: LogFile) -> list[Path]:
    messages = log.path.parent.parent.parent  # messages/inbox/CHAT/message_1.json
    if messages.name != "messages":
        return []
    return [messages.parent.parent if re.fullmatch(r"your_\w*activity\w*", messages.parent.name) else messages.parent]


def _chatgpt(row: Row, log: LogFile) -> Iterator[Entry]:
    unvisited = dict(row["mapping"])
    last = row.get("current_node") or next(reversed(unvisited), None)
    if unvisited and last not in unvisited:
        raise BadRecord(f"current_node is {last!r:.60}, which the conversation does not have. Export it again")
    path = []
    while node := unvisited.pop(last, None):
        path.append(node)
        last = node.get("parent")
    log.header["chats"] = log.header.get("chats", 0) + 1
    for message in filter(None, (node.get("message") for node in reversed(path))):
        parts = _chatgpt_parts(message)
        text = "\n".join(part for part in parts if isinstance(part, str))
        if log.edition > 3:
            text = CHATGPT_CITATION.sub("", CHATGPT_MARKUP.sub(_as_shown, text))
        text = CHATGPT_MARKUP.sub("", text)
        role = plain_name(message["author"]["role"])
        is_hidden = (message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
        if role in (USER, ASSISTANT) and not is_hidden and message.get("recipient", "all") == "all":
            has_attachment = not all(isinstance(part, str) for part in parts)
            yield Message(role, text, None, (log.path, log.header["chats"]), has_attachment)
        elif text.strip():
            yield LeftOut(HIDDEN, text)
    for message in filter(None, (node.get("message") for node in unvisited.values())):
        yield LeftOut("Left out messages on branches that were discarded", _chatgpt_parts(message))


def _as_shown(markup: re.Match[str]) -> str:
    """The names of things and the labels of links are words of the sentence. Citations and pictures are not."""
    kind, first, *_ = (markup[1] + "\ue202").split("\ue202")
    with suppress(BadRecord, LookupError):
        if kind.endswith("entity"):
            return str(parse_json(first)[1])
    return first if kind in ("url", "link_title") else ""


def _chatgpt_parts(message: Row) -> list[Any]:
    content = message.get("content") or {}
    parts = content.get("parts") or [content.get("text") or ""]
    return [part.get("text", part) if isinstance(part, dict) else part for part in parts]  # speech has a transcript


def _claude(row: Row, log: LogFile) -> Iterator[Entry]:
    """Read Claude's export, whose chats branch as ChatGPT's do."""
    mapping: Row = {}
    for number, message in enumerate(row["chat_messages"]):
        blocks = message.get("content") or [{"type": "text", "text": message.get("text") or ""}]
        yield from (LeftOut(HIDDEN, block) for block in blocks if block["type"] != "text")
        parts = [block["text"] for block in blocks if block["type"] == "text"]
        parts += [None] if message.get("attachments") or message.get("files") else []
        mapping[message.get("uuid", str(number))] = {
            "parent": message.get("parent_message_uuid") or next(reversed(mapping), None),
            "message": {"author": {"role": usual_name(plain_name(message["sender"]))}, "content": {"parts": parts}},
        }
    yield from _chatgpt({"mapping": mapping, "current_node": row.get("current_leaf_message_uuid")}, log)


def _folder_with(log: LogFile, account: str) -> list[Path]:
    return [log.path.parent] if log.json_at(log.path.with_name(account)) is not None else []


def find_export(row: Row, log: LogFile) -> Log | None:
    """Recognize an export by one row of its file."""
    discord_folders = [log.path.with_name(log.path.name + "_Files")]
    match row:
        case {"type": str(), "timestamp": _, "content": _, "author": {"name": _, "isBot": _}}:
            return Log("DiscordChatExporter", _discord, discord_folders)
        case {"type": "message" | "service"} if row.keys() & TELEGRAM_DATES and row.keys() & TELEGRAM_SENDERS:
            folders = ["files", "chats"] if log.path.name == "result.json" else []
            return Log("Telegram", _telegram, list(map(log.path.with_name, folders)))
        case {"type": "message", "ts": _}:
            return Log("Slack", _slack, _slack_folders(log))
        case {"sender_name": _, "timestamp_ms": _} | {"senderName": _, "timestamp": _, "isUnsent": _}:
            return Log("Messenger or Instagram", _meta, _meta_folders(log))
        case {"mapping": dict()} if row.keys() & {"current_node", "title"}:
            return Log("ChatGPT", _chatgpt, _folder_with(log, "user.json"))
        case {"chat_messages": list(), "uuid": _}:
            return Log("Claude", _claude, _folder_with(log, "users.json"))
    match _in_lower_case(row):
        case {"authorid": _, "author": _, "date": _, "content": _, "reactions": _}:
            return Log("DiscordChatExporter", _discord_table, discord_folders)
        case {"id": _, "timestamp": _, "contents": _, "attachments": _, **others} if not others:
            kind = "Discord's package, which has only your own messages"
            return Log(kind, _discord_package, _discord_package_folders(log))
    return None


def _in_lower_case(row: Row) -> Row:
    """A table may have been through a spreadsheet."""
    return {plain_name(name): value for name, value in row.items()}
