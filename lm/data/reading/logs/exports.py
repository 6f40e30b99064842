"""The exports that come as JSON or CSV. A new one is a function, and a case in `find_export`."""

import html
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lm.data.reading.fields import plain_name
from lm.data.reading.logs.messages import BOTS, NOTICES, Entry, LeftOut, LogFile, Message
from lm.data.reading.parsing import BadRecord
from lm.data.speakers import ASSISTANT, SOMEONE, USER

Row = dict[str, Any]

DISCORD_NOTICE = re.compile(
    r"(Pinned a message|Joined the server|Started a (call|thread)( that lasted .*)?|Left the group"
    r"|(Added|Removed) .{1,40} (to|from) the group|(Added|Removed) a recipient|Changed the channel icon)\."
    r"|Changed the channel name: .*"
)
TELEGRAM_DATES = "date", "date_unixtime"
TELEGRAM_SENDERS = "from", "from_id", "actor", "action"
SLACK_SPEECH = None, "thread_broadcast", "file_share", "me_message"
SLACK_MARKUP = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")
META_MEDIA = "photos", "videos", "audio_files", "files", "gifs", "sticker", "share", "media"
META_NOTICE = re.compile(
    r"(.{1,60} )?([Rr]eacted \S{1,12} to your message|[Ll]iked a message|sent an attachment\.|unsent a message\.?"
    r"|(missed|started|joined) (a|an|the|your) (\w+ )?(call|chat)( from .{1,60})?\.?|(left|created) the group\.?"
    r"|(added|removed) .{1,60} (to|from) the group\.|named the group .*|changed the (group photo|theme).*"
    r"|set (the|your|his|her|their) (own )?nickname .*)\s*|You are now connected on Messenger\.?"
)
CHATGPT_CITATION = re.compile("\ue200[^\ue200\ue201]*\ue201")


def _discord(row: Row, log: LogFile) -> Iterator[Entry]:
    author = row["author"]
    for person in author, *row.get("mentions", ()):
        log.names[str(person.get("id"))] = person.get("nickname") or person["name"]
    text = row["content"] or ""
    if plain_name(row["type"]) not in ("default", "reply"):
        yield LeftOut(NOTICES, text)
    elif author.get("isBot"):
        yield LeftOut(BOTS, text)
    else:
        channel = ("Discord", found["id"]) if (found := log.header.get("channel")) else None
        has_attachment = bool(row.get("attachments") or row.get("stickers"))
        yield Message(author.get("nickname") or author["name"], text, row["timestamp"], channel, has_attachment)


def _discord_table(row: Row, log: LogFile) -> Iterator[Entry]:
    row = _in_lower_case(row)
    log.names[row["authorid"]] = row["author"]
    if DISCORD_NOTICE.fullmatch(text := row.get("content") or ""):
        yield LeftOut(NOTICES, text)
    else:
        yield Message(row["author"], text, row["date"], has_attachment=bool(row.get("attachments")))


def _discord_folders(log: LogFile) -> list[Path]:
    return [log.path.with_name(log.path.name + "_Files")]


def _discord_package(row: Row, log: LogFile) -> Iterator[Entry]:
    row = _in_lower_case(row)
    if "owner" not in log.header:
        roots = _discord_package_folders(log)
        accounts = (log.json_at(root / name / "user.json") for root in roots for name in ("account", "Account"))
        account: Row = next(filter(None, accounts), {})
        log.header["owner"] = account.get("global_name") or account.get("username") or "me"
    yield Message(log.header["owner"], row.get("contents") or "", row["timestamp"], None, bool(row.get("attachments")))


def _discord_package_folders(log: LogFile) -> list[Path]:
    messages = log.path.parent.parent
    if messages.name.lower() == "messages":
        return [messages.parent]
    return [log.path.parent] if log.json_at(log.path.with_name("channel.json")) else []


def _telegram(row: Row, log: LogFile) -> Iterator[Entry]:
    chat = log.header
    topics = chat.setdefault("topics", {})  # in a forum: by the id of a message, the one that opened its topic
    if row.get("action") == "topic_created":
        topics[row["id"]] = row["id"]
    elif topic := topics.get(row.get("reply_to_message_id")):
        topics[row["id"]] = topic
    parts = row.get("text") or ""
    text = parts if isinstance(parts, str) else "".join(p if isinstance(p, str) else p["text"] for p in parts)
    if row["type"] != "message":
        yield LeftOut(NOTICES, text)
    elif row.get("via_bot") or (chat.get("type") == "bot_chat" and row.get("from_id") == f"user{chat.get('id')}"):
        yield LeftOut(BOTS, text)
    elif "forwarded_from" in row:
        yield LeftOut("Left out forwarded messages", text)
    else:
        channel = "Telegram", chat.get("id") or (log.path, chat.get("number")), topics.get(row.get("id"))
        time = row.get("date_unixtime") or row["date"]
        yield Message(row.get("from") or SOMEONE, text, time, channel, "photo" in row or "file" in row)


def _telegram_folders(log: LogFile) -> list[Path]:
    return [log.path.with_name("files"), log.path.with_name("chats")] if log.path.name == "result.json" else []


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
    user = row.get("user") or SOMEONE
    text = html.unescape(SLACK_MARKUP.sub(unmarked, row.get("text") or ""))
    if row.get("subtype") == "bot_message" or row.get("bot_id") or user in log.header["bots"]:
        yield LeftOut(BOTS, text)
    elif row.get("subtype") not in SLACK_SPEECH:
        yield LeftOut(NOTICES, text)
    else:
        speaker = log.names.get(user) or name(row.get("user_profile") or {}) or user
        is_one_day = re.fullmatch(r"\d{4}-\d\d-\d\d", log.path.stem)
        channel = log.path.parent if is_one_day else log.path, row.get("channel"), row.get("thread_ts")
        yield Message(speaker, text, row["ts"], channel, bool(row.get("files")))


def _slack_folders(log: LogFile) -> list[Path]:
    root = log.path.parent.parent
    return [root] if any(log.json_at(root / name) is not None for name in ("users.json", "channels.json")) else []


def _meta(row: Row, log: LogFile) -> Iterator[Entry]:
    text = _as_utf8(row.get("content") or row.get("text") or "")
    is_event = row.get("type") in ("Call", "Subscribe", "Unsubscribe", "placeholder") or "call_duration" in row
    if is_event or row.get("is_unsent") or row.get("isUnsent") or META_NOTICE.fullmatch(text):
        yield LeftOut(NOTICES, text)
    else:
        speaker = _as_utf8(row.get("sender_name") or row.get("senderName") or SOMEONE)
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
        text = CHATGPT_CITATION.sub("", "\n".join(part for part in parts if isinstance(part, str)))
        role = plain_name(message["author"]["role"])
        is_hidden = (message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
        if role in (USER, ASSISTANT) and not is_hidden and message.get("recipient", "all") == "all":
            has_attachment = not all(isinstance(part, str) for part in parts)
            yield Message(role, text, None, (log.path, log.header["chats"]), has_attachment)
        elif text.strip():
            yield LeftOut("Left out hidden messages, and those to and from tools", text)
    for message in filter(None, (node.get("message") for node in unvisited.values())):
        yield LeftOut("Left out messages that were discarded", _chatgpt_parts(message))


def _chatgpt_parts(message: Row) -> list[Any]:
    content = message.get("content") or {}
    parts = content.get("parts") or [content.get("text") or ""]
    return [part.get("text", part) if isinstance(part, dict) else part for part in parts]  # speech has a transcript


def _chatgpt_folders(log: LogFile) -> list[Path]:
    return [log.path.parent] if log.json_at(log.path.with_name("user.json")) is not None else []


class Export(NamedTuple):
    name: str
    read: Callable[[Row, LogFile], Iterator[Entry]]
    folders: Callable[[LogFile], list[Path]] = lambda log: []  # whose other files are settings and attachments


def find_export(first: Row) -> Export | None:
    """By the first row of a file."""
    match first:
        case {"type": str(), "timestamp": _, "content": _, "author": {"name": _, "isBot": _}}:
            return Export("DiscordChatExporter", _discord, _discord_folders)
        case {"type": "message" | "service"} if first.keys() & TELEGRAM_DATES and first.keys() & TELEGRAM_SENDERS:
            return Export("Telegram", _telegram, _telegram_folders)
        case {"type": "message", "ts": _}:
            return Export("Slack", _slack, _slack_folders)
        case {"sender_name": _, "timestamp_ms": _} | {"senderName": _, "timestamp": _, "isUnsent": _}:
            return Export("Messenger or Instagram", _meta, _meta_folders)
        case {"mapping": dict()} if first.keys() & {"current_node", "title"}:
            return Export("ChatGPT", _chatgpt, _chatgpt_folders)
    match _in_lower_case(first):
        case {"authorid": _, "author": _, "date": _, "content": _, "reactions": _}:
            return Export("DiscordChatExporter", _discord_table, _discord_folders)
        case {"id": _, "timestamp": _, "contents": _, "attachments": _, **others} if not others:
            return Export(
                "Discord's package, which has only your own messages", _discord_package, _discord_package_folders
            )
    return None


def _in_lower_case(row: Row) -> Row:
    """A table may have been through a spreadsheet."""
    return {plain_name(name): value for name, value in row.items()}
