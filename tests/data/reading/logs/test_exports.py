import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest

from lm.data.reading import parsing, sources
from lm.errors import UserError

SAMPLES = Path(__file__).parents[1] / "samples"
TEXTS = "Is the café open on Sunday?", "Only until noon 😊", "Then Saturday.\nBring the map.", "Will do."
TURNS = list(zip(["Orsolya", "Tevin"] * 2, TEXTS, strict=True))
SLACK = [*((name.lower(), text) for name, text in TURNS), ("orsolya", "@⓵ tea & cake, see the menu")]
RIGHT = {
    "speaker_rows.csv": (TURNS * 3, ""),
    "discord_exporter.json": (TURNS, "notices: 1"),
    "discord_exporter.csv": (TURNS, ""),
    "discord_package": ([("me", TEXTS[0]), ("me", TEXTS[2])], "hold no messages: 2"),
    "telegram_service.json": (TURNS, "notices: 1"),
    "telegram_account.json": (TURNS + TURNS[:2], "notices: 1"),
    "whatsapp_android.txt": (TURNS, "media, or empty: 1"),
    "whatsapp_export.zip": (TURNS, "notices: 1"),
    "irc.log": ([*((name, text.partition("\n")[0]) for name, text in SLACK[:4]), ("tevin", "/me waves")], "notices: 2"),
    "line_ja.txt": ([("森川", "日曜は空いてる？"), ("春野", "午前なら\n大丈夫")], "notices: 1"),
    "slack_export": (SLACK, "notices: 1"),
    "slack_export/walks": (SLACK, "notices: 1"),
    "messenger_message_1.json": (TURNS, ""),
    "chatgpt_conversations.json": ([("user", "Paint the gate red."), ("assistant", "The gate is red now.")], "ded: 1"),
}


def zipped(entries):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in entries.items():
            archive.writestr(name, text if isinstance(text, str) else json.dumps(text))
    return content.getvalue()


@pytest.mark.parametrize("name", RIGHT)
def test_each_export_gives_its_turns_and_counts_the_rest(read, name):
    found = read(SAMPLES / name)
    turns, warning = RIGHT[name]
    assert found.turns == turns
    assert warning in found.warnings if warning else not found.warnings


@pytest.mark.parametrize("name", [name for name in RIGHT if not name.endswith((".zip", "walks"))])
def test_a_zip_reads_as_its_content(read, name, tmp_path):
    assert read(shutil.make_archive(tmp_path / "export", "zip", SAMPLES, name)).turns == RIGHT[name][0]


def test_the_chats_of_an_account_stay_apart(read):
    assert read(SAMPLES / "telegram_account.json", gap_minutes=1e9).chats == [TURNS, TURNS[:2]]


def test_an_export_can_be_larger_than_a_record(read, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_RECORD_CHARACTERS", 500)
    assert len(read(SAMPLES / "telegram_account.json").turns) == 6


def test_slack_keeps_threads_apart_and_joins_its_days(read, write):
    def message(text, ts, **more):
        return {"type": "message", "user": "U1", "text": text, "ts": str(ts), **more}

    export = {
        "users.json": [{"id": "U1", "name": "o", "profile": {"display_name": "Orsolya"}}],
        "integration_logs.json": [{"user_name": "o", "text": "added an app"}] * 2,
        "walks/2024-03-01.json": [message("a", 1), message("b", 2, thread_ts="2"), message("beep", 3, bot_id="B1")],
        "walks/2024-03-02.json": [message("c", 4, thread_ts="2"), message("<https://example.com/x> <!here>", 5)],
        "__MACOSX/walks/._2024-03-01.json": "\0",
    }
    found = read(write("slack.zip", zipped(export)))
    assert found.texts == [["a", "<|link|> @here"], ["b", "c"]]
    assert found.turns[0][0] == "Orsolya"
    assert "bots: 1" in found.warnings


def test_instagrams_parts_are_one_chat_and_its_other_files_are_not_text(read, write):
    def part(*times):
        messages = [
            {"sender_name": "Zo\u00c3\u00ab", "timestamp_ms": 17 * 10**11 + at, "content": f"m{at}"} for at in times
        ]
        return {"participants": [{"name": "Z"}], "messages": messages}

    inbox = "your_instagram_activity/messages/inbox/zoe_1"
    export = {f"{inbox}/message_1.json": part(4, 3), f"{inbox}/message_2.json": part(2, 1), "logins/a.txt": "secret"}
    assert read(write("a.zip", zipped(export))).chats == [[("Zoë", f"m{at}") for at in (1, 2, 3, 4)]]


def test_a_file_that_is_named_is_read_even_beside_an_export(read, tmp_path):
    shutil.copytree(SAMPLES / "slack_export", tmp_path, dirs_exist_ok=True)
    (tmp_path / "notes.txt").write_text("Mine")
    assert read([tmp_path / "notes.txt", tmp_path / "walks"]).turns == [(None, "Mine"), *SLACK]


def test_discords_bots_mentions_and_attachments(read, write):
    def message(content, is_bot=False, **more):
        author = {"id": "1", "name": "tevin", "nickname": None, "isBot": is_bot}
        return {"type": "Default", "timestamp": "2024-03-01T10:00:00Z", "content": content, "author": author, **more}

    mentions = [{"id": "22", "name": "o", "nickname": "Orsolya"}]
    said = [message("beep", True), message("<@!22> <:tea:123456789012>", mentions=mentions, attachments=[{"id": 1}])]
    found = read(write("a.json", json.dumps({"messages": said})))
    assert found.turns == [("tevin", "@Orsolya :tea: <|attachment|>")]
    with pytest.raises(UserError, match=r"b.json, line 1: this is not shaped like"):
        read(write("b.json", json.dumps({"messages": [*said, {"author": 5}]})))


def discord(*messages):
    rows = [
        {
            "type": "Default",
            "timestamp": f"2025-03-01T10:0{minute}:00Z",
            "content": f"m{minute}",
            "author": {"id": id, "name": "n", "nickname": name, "isBot": is_bot},
        }
        for minute, (id, name, is_bot) in enumerate(messages)
    ]
    return json.dumps({"channel": {"id": "5"}, "messages": rows})


def test_a_person_is_their_id_and_a_webhook_is_its_names(read, write):
    people = ("1", "Sam", False), ("2", "Sam", False), ("1", "Sammy", False), ("7", "Red", True), ("7", "Blue", True)
    path = write("a.json", discord(*people))
    assert "data.bots=true" in read(path).warnings
    assert [name for name, _ in read(path, bots=True).turns] == ["Sam", "Sam-2", "Sam", "Red", "Blue"]


@pytest.mark.parametrize(
    ("account", "messages"), [("Account", "Messages"), ("アカウント", "メッセージ"), ("Konto", "Nachrichten")]
)
def test_discords_package_in_any_language(read, write, tmp_path, account, messages):
    rows = [{"ID": n, "Timestamp": f"2025-03-01 10:0{n}:00", "Contents": f"m{n}", "Attachments": ""} for n in (2, 1)]
    package = {
        f"{account}/user.json": {"id": "11", "username": "aka_r", "global_name": "あか", "email": "aka@example.org"},
        f"{messages}/index.json": {"501": "Direct Message"},
        f"{messages}/c501/channel.json": {"id": "501"},
        f"{messages}/c501/messages.json": rows,
        "README.txt": "Welcome.",
    }
    shutil.unpack_archive(path := write("package.zip", zipped(package)), tmp_path / "package")
    for source in path, tmp_path / "package", tmp_path / "package" / messages:
        assert read(source).turns == [("あか", "m1"), ("あか", "m2")]
    with pytest.raises(UserError, match="details of an account") as refusal:
        read(tmp_path / "package" / account)
    assert "email" not in str(refusal.value)


def test_telegram_may_start_with_any_row(read, write):
    export = json.loads((SAMPLES / "telegram_service.json").read_text())
    export["messages"].insert(0, {"id": 0, "type": "unsupported"})
    found = read(write("result.json", json.dumps(export)))
    assert (found.turns, "as Telegram" in found.notes) == (TURNS, True)


def test_slacks_uploads_are_media_and_their_comments_are_speech(read, write):
    upload = "<@U1> uploaded a file: <https://example.org/map.png|map>"
    rows = [
        {"subtype": "file_share", "text": upload},
        {"subtype": "file_share", "text": upload + " and commented: Our way"},
        {"subtype": "file_comment", "text": "<@U1> commented on a file", "comment": {"user": "U1", "comment": "Nice"}},
        {"subtype": "file_share", "text": "Here it is", "files": [{}]},
    ]
    export = [{"type": "message", "user": "U1", "ts": str(at), **row} for at, row in enumerate(rows)]
    texts = ["Our way <|attachment|>", "Nice", "Here it is <|attachment|>"]
    assert read(write("a.json", json.dumps(export))).texts == [texts]


def test_someone_on_messenger_may_say_what_a_notice_says(read, write):
    said = "Sorry, I missed the call", "Tevin missed your call.", "I left the group."
    rows = [{"sender_name": "Tevin", "timestamp_ms": 1 + at, "content": text} for at, text in enumerate(said)]
    assert read(write("a.json", json.dumps({"messages": rows}))).texts == [list(said[::2])]


def test_chatgpts_markup_keeps_the_words_of_the_sentence(read, write):
    text = (
        '\ue203Go to \ue200entity\ue202["city","Ky\\u014dto",0]\ue201\ue204.\ue200cite\ue202turn0search1\ue201 See '
        "\ue200url\ue202the map\ue202https://example.org\ue201.【3†source】 【Note】"
        ":contentReference[oaicite:0]{index=0}"
    )
    message = {"author": {"role": "assistant"}, "content": {"parts": [text]}}
    export = [{"title": "Trip", "mapping": {"a": {"message": message}}}]
    assert read(write("a.json", json.dumps(export))).texts == [["Go to Kyōto. See the map. 【Note】"]]


def test_claude_gives_the_last_branch_without_tools_or_the_account(read, write):
    def message(uuid, parent, sender, *blocks):
        content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
        return {"uuid": uuid, "parent_message_uuid": parent, "sender": sender, "text": "flat", "content": content}

    branched = [
        message("a", "0", "human", "Name a hill."),
        message("b", "a", "assistant", "No."),
        message("c", "a", "assistant", {"type": "thinking", "thinking": "Let me see."}, "Box Hill."),
    ]
    older = [{"uuid": "d", "sender": "human", "text": "Hi"}, {"uuid": "e", "sender": "assistant", "text": "Hello"}]
    export = {
        "conversations.json": [{"uuid": "1", "chat_messages": chat} for chat in ([], branched, older)],
        "users.json": [{"full_name": "Red", "email_address": "red@example.org"}],
    }
    assert read(write("a.zip", zipped(export))).chats == [
        [("user", "Name a hill."), ("assistant", "Box Hill.")],
        [("user", "Hi"), ("assistant", "Hello")],
    ]


def test_a_zip_past_its_limits_or_damaged_is_refused(read, write, monkeypatch):
    content = zipped({"a.txt": "a" * 1000, "b.txt": "b", "c.txt.gz": ""})
    assert "Skipped files of no known format: 1" in read(write("a.zip", content)).warnings
    for damaged in content[:-30], content[:40] + b"\xff" * 5 + content[45:]:
        with pytest.raises(UserError, match=r"b\.zip.* cannot be read"):
            read(write("b.zip", damaged))
    with pytest.raises(UserError, match="export that again as JSON"):
        read(write("c.zip", zipped({"messages.html": "<p>"})))
    for limit, value, words in ("MOST_UNPACKED_BYTES", 1000, "unpacked text"), ("MOST_ENTRIES", 2, "2 entries"):
        monkeypatch.setattr(sources, limit, value)
        monkeypatch.setattr("lm.data.reading.reader._last_logs", {})
        with pytest.raises(UserError, match=f"a.zip is over .*{words}"):
            read(write("a.zip", content))
