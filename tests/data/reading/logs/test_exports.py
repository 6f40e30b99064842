import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest

from lm.data.reading import files, parsing
from lm.errors import UserError

SAMPLES = Path(__file__).parents[1] / "samples"
TEXTS = "Is the café open on Sunday?", "Only until noon 😊", "Then Saturday.\nBring the map.", "Will do."
TURNS = list(zip(["Orsolya", "Tevin"] * 2, TEXTS, strict=True))
SLACK = [*((name.lower(), text) for name, text in TURNS), ("orsolya", "@tevin tea & cake, see the menu")]
RIGHT = {
    "speaker_rows.csv": (TURNS * 3, ""),
    "discord_exporter.json": (TURNS, "notices: 1"),
    "discord_exporter.csv": (TURNS, ""),
    "discord_package": ([("me", TEXTS[0]), ("me", TEXTS[2])], "hold no messages: 2"),
    "telegram_service.json": (TURNS, "notices: 1"),
    "telegram_account.json": (TURNS + TURNS[:2], "notices: 1"),
    "whatsapp_android.txt": (TURNS, "media, or empty: 1"),
    "whatsapp_export.zip": (TURNS, "notices: 1"),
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


def test_overlapping_exports_count_each_message_once(read, tmp_path):
    for name in "march.json", "april.json":
        shutil.copy(SAMPLES / "discord_exporter.json", tmp_path / name)
    found = read(tmp_path)
    assert found.turns == TURNS
    assert "count once: 4" in found.notes


WHATSAPP = {
    "iPhone": "[{d}.03.24, 22:0{m}:00] {who}: {text}",
    "American": "3/{d}/24, 10:0{m}\u202fPM - {who}: {text}",
    "Spanish": "{d}/3/24 10:0{m} p.\u00a0m. - {who}: {text}",
    "Japanese": "[2024/03/{d} 午後10:0{m}:00] {who}: {text}",
    "Korean": "2024. 3. {d}. 오후 10:0{m} - {who}: {text}",
    "Canadian": "2024-03-{d}, 10:0{m} p.m. - {who}: {text}",
    "Danish": "{d}.03.2024 22.0{m} - {who}: {text}",
}


@pytest.mark.parametrize("phone", WHATSAPP)
def test_whatsapp_on_any_phone(read, write, phone):
    said = [("Walks", "\u200eMessages are encrypted."), *TURNS, ("Tevin", "\u200eimage omitted")]
    lines = [WHATSAPP[phone].format(d=12 + m // 3, m=m, who=who, text=text) for m, (who, text) in enumerate(said)]
    assert read(write("chat.txt", "\r\n".join(lines))).chats == [TURNS[:2], TURNS[2:]]


def test_what_whatsapp_wrote_is_not_speech(read, write):
    said = [
        'Tevin changed the subject to "Plan: May"',
        "Tevin: This message was deleted",
        "Tevin: IMG-1.jpg (file attached)\nOur tent",
        "Tevin: At ten: sharp <This message was edited>",
        "\u202a+44 7700 900123\u202c: <Medien ausgeschlossen>",
        "\u202a+44 7700 900123\u202c: Me too",
    ]
    turns = read(write("a.txt", "".join(f"01/03/2024, 10:00 - {line}\n" for line in said))).turns
    assert [text for _, text in turns] == ["Our tent <|attachment|>", "At ten: sharp", "Me too"]
    assert turns[-1][0].startswith("member-")


def test_line_in_english_without_its_tag(read, write):
    lines = (
        "Chat history with Tevin",
        "Saved on: 3/5/2024, 12:00",
        "",
        "Fri, 3/1/2024",
        "9:05 PM\tTevin\tOne",
        "",
        "two",
    )
    more = "9:06 PM\tOrsolya\t[Sticker]", "", "Sat, 3/2/2024", "9:07 PM\tOrsolya\tThree"
    assert read(write("a.txt", "\n".join(lines + more))).chats == [[("Tevin", "One\n\ntwo")], [("Orsolya", "Three")]]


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


def test_a_zip_past_its_limits_or_damaged_is_refused(read, write, monkeypatch):
    content = zipped({"a.txt": "a" * 1000, "b.txt": "b", "c.txt.gz": ""})
    assert "Skipped files of no known format: 1" in read(write("a.zip", content)).warnings
    for damaged in content[:-30], content[:40] + b"\xff" * 5 + content[45:]:
        with pytest.raises(UserError, match=r"b\.zip.* cannot be read"):
            read(write("b.zip", damaged))
    with pytest.raises(UserError, match="export that again as JSON"):
        read(write("c.zip", zipped({"messages.html": "<p>"})))
    for limit, value, words in ("MOST_UNPACKED_BYTES", 1000, "unpacked text"), ("MOST_ENTRIES", 2, "2 entries"):
        monkeypatch.setattr(files, limit, value)
        with pytest.raises(UserError, match=f"a.zip is over .*{words}"):
            read(write("a.zip", content))
