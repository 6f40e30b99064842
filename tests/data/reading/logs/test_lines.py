import pytest

TEXTS = "Is the café open on Sunday?", "Only until noon 😊", "Then Saturday.\nBring the map.", "Will do."
TURNS = list(zip(["Red", "Blue"] * 2, TEXTS, strict=True))

# Just before and after 13:00, and then just before and after the next midnight.
WHATSAPP = {
    "German": "[01.03.25, 12:58:05]|[01.03.25, 13:01:05]|[01.03.25, 23:59:05]|[02.03.25, 00:03:05]",
    "American": "3/1/25, 12:58\u202fPM -|3/1/25, 1:01\u202fPM -|3/1/25, 11:59\u202fPM -|3/2/25, 12:03\u202fAM -",
    "older iPhone": "3/1/15, 12:58:05 PM:|3/1/15, 1:01:05 PM:|3/1/15, 11:59:05 PM:|3/2/15, 12:03:05 AM:",
    "Spanish": "1/3/25 12:58 p.\xa0m. -|1/3/25 1:01 p.\xa0m. -|1/3/25 11:59 p.\xa0m. -|2/3/25 12:03 a.\xa0m. -",
    "Finnish": "1.3.2025 klo 12.58 ip. -|1.3.2025 klo 1.01 ip. -|1.3.2025 klo 11.59 ip. -|2.3.2025 klo 12.03 ap. -",
    "Quebec": "2025-03-01 12 h 58 -|2025-03-01 13 h 01 -|2025-03-01 23 h 59 -|2025-03-02 00 h 03 -",
    "Bulgarian": "[1.03.25 г., 12:58 ч.]|[1.03.25 г., 13:01 ч.]|[1.03.25 г., 23:59 ч.]|[2.03.25 г., 0:03 ч.]",
    "Vietnamese": "12:58, 01/03/2025 -|13:01, 01/03/2025 -|23:59, 01/03/2025 -|00:03, 02/03/2025 -",
    "Korean": "2025. 3. 1. 오후 12:58 -|2025. 3. 1. 오후 1:01 -|2025. 3. 1. 오후 11:59 -|2025. 3. 2. 오전 12:03 -",
    "Hindi": "1/3/25, दोपहर 12:58 -|1/3/25, दोपहर 1:01 -|1/3/25, रात 11:59 -|2/3/25, रात 12:03 -",
    "Arabic": "١~/٣~/٢٠٢٥، ١٢:٥٨ م -|١~/٣~/٢٠٢٥، ١:٠١ م -|١~/٣~/٢٠٢٥، ١١:٥٩ م -|٢~/٣~/٢٠٢٥، ١٢:٠٣ ص -",
    "Persian": "~۱۴۰۴/۲/۳۰، ۱۲:۵۸ -|~۱۴۰۴/۲/۳۰، ۱۳:۰۱ -|~۱۴۰۴/۲/۳۰، ۲۳:۵۹ -|~۱۴۰۴/۲/۳۱، ۰:۰۳ -",
    "Buddhist": "[28/2/2567 BE, 12:58]|[28/2/2567 BE, 13:01]|[28/2/2567 BE, 23:59]|[29/2/2567 BE, 00:03]",
    "Japanese era": "[R7/03/01 午後0:58]|[R7/03/01 午後1:01]|[R7/03/01 午後11:59]|[R7/03/02 午前0:03]",
}


@pytest.mark.parametrize("phone", WHATSAPP)
def test_whatsapp_on_any_phone(read, write, phone):
    stamps = WHATSAPP[phone].replace("~", "\u200f").split("|")
    lines = [f"{stamp} {name}: {text}" for stamp, (name, text) in zip(stamps, TURNS, strict=True)]
    assert read(write("chat.txt", "\r\n".join(lines))).chats == [TURNS[:2], TURNS[2:]]


def whatsapp(stamp, *lines):
    return "".join(f"{stamp} {line}\n" for line in lines)


def test_what_whatsapp_wrote_is_not_speech(read, write):
    notices = [
        'Blue changed the subject to "Plan: May"',
        "Red added you to a group in the community: Hill Walkers",
        "Redがあなたをコミュニティのグループに追加しました: 山歩き",
        "Welcome to the group: General",
        "Red changed the subject to: Plan",
        "Blue: This message was deleted",
        "Blue: <Medien ausgeschlossen>",
        "Blue: live location shared",
        "Blue: Standort: https://maps.google.com/?q=50.94,6.95",
        "Blue: Our route.pdf (file attached)\nOur route.pdf",
        "Red: POLL:\nWhich day?\nOPTION: Friday (1 vote)\nOPTION: Sunday (2 votes)\n",
        "Red: SONDAGE :\nQuel jour ?\nOPTION : Lundi (0 vote)\nOPTION : Mardi (2 votes)",
    ]
    others = "~\u202fBlue: IMG-1.jpg (file attached)\nOur tent", "Blue: At ten: sharp <This message was edited>"
    found = read(write("a.txt", whatsapp("01/03/2024, 10:00 -", *notices, *others)))
    assert found.turns == [("Blue", "Our tent <|attachment|>"), ("Blue", "At ten: sharp")]
    marked = "Walks: \u200eViestit ovat salattuja.", "Red: \u200ekuva jätetty pois", "Red: \u200e@Blue hei"
    assert read(write("b.txt", whatsapp("[1.3.2025 klo 10.00.05]", *marked))).turns == [("Red", "@Blue hei")]


@pytest.mark.parametrize(
    "log",
    [
        "10:00 <red> Hi\n10:01  * blue waves\n10:02 -!- red has quit\n",
        "2024-03-01 10:00:00\tred\tHi\n2024-03-01 10:01:00\t *\tblue waves\n2024-03-01 10:02:00\t<--\tred has quit\n",
    ],
)
def test_an_action_on_irc_is_speech(read, write, log):
    assert read(write("a.log", log)).turns == [("red", "Hi"), ("blue", "/me waves")]


def test_a_chat_of_notices_alone_is_no_text_and_a_second_export_in_a_file_is_pointed_out(read, write, tmp_path):
    write("all/a.txt", whatsapp("01/03/2024, 10:00 -", "Messages are end-to-end encrypted.", "+44 7700 900123 joined"))
    write(
        "all/b.txt", whatsapp("01/03/2024, 10:00 -", "Red: Hi") + whatsapp("[01.03.24, 10:00:00]", *["Blue: Ho"] * 30)
    )
    found = read(tmp_path / "all")
    assert [speaker for speaker, _ in found.turns] == ["Red"]
    assert "may be a second export" in found.warnings


def test_nothing_spoken_on_whatsapp_is_lost(read, write):
    said = [
        "he wrote:\n[09:00, 25/12/2023] Gold: see you\n25/12/2023, 09:00 - Gold: or not\n3/24/24 from 10:00 - free",
        "\u200eYes, until \u200esix or seven",
        "<sigh>",
        "10.30 (maybe)",
        "Scores:\nso far\nRed: 3 (2 wins)\nBlue: 1 (no wins)",
    ]
    found = read(
        write("a.txt", whatsapp("3/24/24, 10:00 -", *(f"Anna from the running club: {text}" for text in said)))
    )
    assert found.texts == [[text.replace("\u200e", "") for text in said]]


@pytest.mark.parametrize(
    ("first", "second", "clock"),
    [
        ("Fri, 2/28/2025", "Sat, 3/1/2025", "9:0{} PM"),
        ("Friday, February 28, 2025", "Saturday, March 1, 2025", "10:0{}"),
        ("R7/02/09(日)", "R7/02/10(月)", "10:0{}"),
        ("民國114/03/01（六）", "民國114/03/02（日）", "下午01:0{}"),
        ("ส. 1/3/2568 BE", "อา. 2/3/2568 BE", "10.0{}"),
        ("2025. 3. 1. 토요일", "2025. 3. 2. 일요일", "오후 1:0{}"),
    ],
)
def test_line_in_any_calendar(read, write, first, second, clock):
    said = [
        "Red\tOne(emoji)\n\n3/4/2025\ntwo",
        "Blue\t[Sticker]",
        "Red\tRed added items to an album.",
        "あか\tあかがアルバムを作成しました",
        f"Red\tRed is my name\n\n{second}",
        'Blue\t"Say ""three""\n\n3/4/2025"',
    ]
    lines = ["Chat history", "Saved on: 3/5/2025, 12:00", "", first]
    lines += [f"{clock.format(minute)}\t{rest}" for minute, rest in enumerate(said)]
    assert read(write("a.txt", "\n".join(lines))).chats == [
        [("Red", "One\n\n3/4/2025\ntwo"), ("Red", "Red is my name")],
        [("Blue", 'Say "three"\n\n3/4/2025')],
    ]


@pytest.mark.parametrize(
    "stamp", ["03/01/2024 10:00", "3/1/2024 10:00\u202fAM", "01-Mar-24 10:00 AM", "1.3.2024 10.00"]
)
def test_discord_chat_exporters_text(read, write, stamp):
    rule = "=" * 62
    said = [
        "red (pinned)\nOne\n\ntwo\n\n{Attachments}\nhttps://example.org/a.png\n\n{Reactions}\n👍 (2)",
        "blue\nPinned a message.\n",
        "blue\n\n\n{Embed}\nA title\n",
        "blue\nThree\n",
    ]
    text = f"{rule}\nGuild: Walks\nChannel: general\n{rule}\n\n" + "".join(f"[{stamp}] {each}\n\n" for each in said)
    whole = read(write("a.txt", text + f"{rule}\nExported 4 message(s)\n{rule}\n"))
    cut_off = read(write("b.txt", text))
    assert whole.turns == cut_off.turns == [("red", "One\n\ntwo <|attachment|>"), ("blue", "Three")]
    assert ("incomplete" in whole.warnings, "incomplete" in cut_off.warnings) == (False, True)


HOST = "~red@host.example"
# A client's line of speech, its notice, and what it writes when day {d} begins.
LINE_LOGS = {
    "irssi": (
        "10:00 <@{who}> {text}",
        f"10:00 -!- red [{HOST}] has joined #walks",
        "--- Day changed Sat Mar 0{d} 2024",
    ),
    "WeeChat": ("2024-03-0{d} 10:00:00\t+{who}\t{text}", f"2024-03-01 10:00:00\t-->\tred ({HOST}) has joined", ""),
    "ZNC": ("[2024-03-0{d} 10:00:00] <{who}> {text}", f"[2024-03-01 10:00:00] *** Quits: red ({HOST}) (<a> b)", ""),
    "HexChat": ("Mar 0{d} 10:00:00 <{who}>\t{text}", f"Mar 01 10:00:00 *\tred ({HOST})", "**** BEGIN LOGGING AT Fri"),
    "mIRC": (
        "\x0301[10:00] <{who}> \x02{text}\x02",
        f"[10:00] * Joins: red ({HOST})",
        "Session Time: Sat Mar 0{d} 00:00:00 2024",
    ),
    "Textual": ("[2024-03-0{d}T10:00:00+0000] <{who}> {text}", f"[2024-03-01T10:00:00+0000] red ({HOST}) left", ""),
    "dircproxy": (f"[{{d}} Mar 10:00] <{{who}}!{HOST}> {{text}}", f"[1 Mar 10:00] --> red ({HOST}) joined", ""),
    "ii": ("1709{d}87200 <{who}> {text}", f"1709187200 -!- red({HOST}) has joined", ""),
    "colons": (
        "[10:00:00]  {who}: {text}",
        f"[10:00:00] red ({HOST}) quit: bye",
        "# Start logging at 2024-03-0{d} 09:00",
    ),
}


@pytest.mark.parametrize("client", LINE_LOGS)
def test_a_line_log_is_a_conversation_without_its_hosts(read, write, client):
    speech, notice, new_day = LINE_LOGS[client]
    turns = [("red", "See https://example.org/a"), ("blue", "red: at 10:30 <maybe>")]
    lines = []
    for day in 1, 2:
        lines += [new_day.format(d=day), notice, *(speech.format(d=day, who=who, text=text) for who, text in turns)]
    assert (
        read(write("a.log", "\n".join(lines))).chats == [[("red", "See <|link|>"), ("blue", "⓵: at 10:30 <maybe>")]] * 2
    )


@pytest.mark.parametrize("stamp", ["", "[10.00] ", "[1709287200] ", "[Friday, March 1, 2024] [10:00:00 AM CET] "])
def test_nicks_in_brackets_are_a_chat_under_any_stamp(read, write, stamp):
    turns = [("red", "One"), ("blue", "Two"), ("red", "Three")]
    assert read(write("a.log", "".join(f"{stamp}< {who}> {text}\n" for who, text in turns))).chats == [turns]


def test_a_day_on_which_no_one_spoke_is_no_text(read, write, tmp_path):
    write("logs/2024-03-01.log", f"[10:00:00] *** Joins: red ({HOST})\n")
    write("logs/walks.weechatlog", "2024-03-02 10:00:00\tred\tAnyone?\n2024-03-02 10:01:00\t<--\tred has quit\n")
    assert read(tmp_path / "logs").turns == [("red", "Anyone?")]


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-01 10:00:00 - INFO: started\n2024-03-01 10:00:01 - DEBUG: waiting\n",
        "2024-03-01 10:00:00 INFO - server: started\n2024-03-01 10:00:01 INFO - client: waiting\n",
        "10:00:00\tINFO\tstarted\n10:00:01\tWARN\twaiting\n",
        "Mar  1 10:00:00 box sshd[12]: accepted\nMar  1 10:00:01 box cron[7]: started\n",
        "<p> One </p>\n<li> Two </li>\n",
        "00:00:01.000 --> 00:00:02.000\nHello there.\n\n",
        "We met at 10:00 sharp: it rained.\nThey left at 11:30 today: it had stopped.\n",
        "A chapter\nIt was on the channel that\n10:00 <red> I said this\nand so the story went on.\n",
    ],
)
def test_other_text_with_times_or_brackets_is_no_chat(read, write, text):
    assert read(write("a.txt", text * 3)).turns == [(None, text * 3)]
