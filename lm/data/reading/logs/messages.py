"""The messages that every kind of log is turned into, and the notices that chat programs write among them."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lm.data.config import DataConfig
from lm.data.reading.omissions import Omissions

NOTICES = "Left out system notices"
MEDIA = "Left out messages that are only media, or empty"
Person = tuple[str, object] | None  # the chat program, and the speaker's id in it


class Message(NamedTuple):
    speaker: str
    text: str
    time: Any = None  # as the log has it
    channel: Hashable = None  # None is the file's own
    has_attachment: bool = False
    person: Person = None
    is_bot: bool = False


class LeftOut(NamedTuple):
    what: str  # opens the warning
    text: Any = None


Entry = Message | LeftOut
Entries = Iterator[tuple[int, Entry]]  # each after the number of its line or row


class Log(NamedTuple):
    """The reader for a file that is a log."""

    kind: str
    read: Callable[..., Iterator]  # It gives the entries of a row, or those of the file with their line numbers.
    folders: Sequence[Path] = ()  # whose other files are settings and attachments
    is_export: bool = True
    is_in_order: bool = False  # whatever its times say


@dataclass
class LogFile:
    """What the reader of a row can know beside that row."""

    path: Path
    config: DataConfig
    edition: int  # of the reader
    json_at: Callable[[Path], Any]  # the content of another file of the export, or None; * stands for its folder
    names: dict[str, str]  # by the ids that mentions use; all files add to it
    omissions: Omissions
    header: dict[str, Any] = field(default_factory=dict)  # the fields before the row's list, and its `number`


# Chat programs write these themselves, and their exports do not set them apart from what people said.
WHATSAPP_EDITED = re.compile(
    r"\s[\u200e\u200f]?<[^<>]{0,80}(edit|bearbeitet|modifi|bewerkt|измен|編集|编辑|수정)[^<>]{0,80}>$"
)
WHATSAPP_ATTACHED = re.compile(r"\s?[\u200e\u200f](<[^<>]+>|\w+( \w+){1,2})$")
WHATSAPP_NOTICE = re.compile(
    r"(null|This message was deleted|You deleted this message|Missed (group )?(voice|video) call"
    r"|Messages .{0,60}end-to-end encrypt.*"
    r"|Waiting for this message.*|Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht"
    r"|Se eliminó este mensaje|Eliminaste este mensaje|Ce message a été supprimé|Vous avez supprimé ce message"
    r"|Mensagem apagada|Você apagou esta mensagem|Questo messaggio è stato eliminato|Dit bericht is verwijderd"
    r"|Данное сообщение удалено|Pesan ini dihapus|このメッセージは削除されました)[.。]?"
)
DISCORD_NOTICE = re.compile(
    r"(Pinned a message|Joined the server|Started a (call|thread)( that lasted .*)?|Left the group"
    r"|(Added|Removed) .{1,40} (to|from) the group|(Added|Removed) a recipient|Changed the channel icon)\."
    r"|Changed the channel name: .*"
)
META_NOTICE = re.compile(
    r"(.{1,60} )?([Rr]eacted \S{1,12} to your message|[Ll]iked a message|sent an attachment\.|unsent a message\.?"
    r"|(missed|started|joined) (a|an|the|your) (\w+ )?(call|chat)( from .{1,60})?\.?|(left|created) the group\.?"
    r"|(added|removed) .{1,60} (to|from) the group\.|named the group .*+|changed the (group photo|theme).*+"
    r"|set (the|your|his|her|their) (own )?nickname .*+)\s*|You are now connected on Messenger\.?"
)
LINE_MEDIA = re.compile(
    r"\[[^\[\]\n]{1,20}\]|(☎|\[(位置情報|Location|連絡先|Contact|アルバム|Albums?|ファイル|File)\]).*", re.DOTALL
)

# The third edition of the reader uses those above, so more wordings go below.

WHATSAPP_MEDIA = re.compile(
    r"\W{0,2}(?:<(?![a-z]+>|3)[^<>@/]+>"  # <Media omitted>, but not <sigh>
    r"|[A-Z]{3}-\d{8}-WA\d+\.\w* \([^()]+\)"
    r"|.{1,200}\.\w{2,4} \([^()]{0,20}"
    r"(attach|angehängt|adjunt|joint|anex|allegat|bijgev|добавлен|添付|附件|첨부|lampir)[^()]{0,20}\)"
    r"|[^\s:]{1,20}(?: location)? ?: https://(maps\.google\.com/\?q=[-\d.,]+|foursquare\.com/v/\S+)"
    r"|(image|video|audio|sticker|GIF|document|Contact card) omitted|(Bild|Video|Audio|Sticker|GIF) weggelassen)$"
)
WHATSAPP_OPENING = re.compile("WhatsApp|end-to-end|Ende-zu-Ende|extremo a extremo|bout en bout|ponta a ponta|сквозн")
# This one starts where a speaker's name would.
WHATSAPP_NOTICE_LINE = re.compile(
    r"(?:[^\s:]{1,40} ){6}"  # a sentence, and no name
    r"|(?=(?:[^\s:]{1,40} ){5})[^:]{0,80}"
    r"(?i:communit|comunidad|communaut|сообществ|komunitas|topluluk|społeczno|yhteisö)"
    r"|Welcome to the |[^:]{1,60} (?:changed|added|created|joined|removed|pinned|geändert|hinzugefügt|cambió|añadió"
    r"|alterou|adicionou|modifié|ajouté|изменила?|добавила?)\b"
    r"|(?=[^:]{15})[^:]{0,80}(?:コミュニティ|社群|커뮤니티)"
    r"|[^:]{1,60}:\s(?:"
    # A poll has a heading, a question, and options with their votes.
    r"[^\s:]{1,20}\s?[:：] *\n.*\n([^\s:]{1,20}\s?[:：]).*[(（][^()\n]{1,30}[)）] *"
    r"(?:\n\1(?>.*[(（][^()\n]{1,30}[)）]) *)+\Z"
    r"|EVENT: .*\nEvent Start time: "
    r"|(.{1,200})\.\w{2,4} \([^()]{1,40}\)\n\2(?:\.\w{2,4})?\Z"  # a document, and its title
    r"|(?i:live location shared|Live-Standort wird geteilt|ubicación en tiempo real compartida"
    r"|localização em tempo real compartilhada|(?:position|localisation) en direct partagée"
    r"|posizione in tempo reale condivisa|live locatie gedeeld|Verpasster (?:Sprach|Video)anruf)\.?\Z)"
)
# LINE gives some notices a sender, whom their text names again.
LINE_NOTICE = re.compile(
    r"([^\t\n]{1,60})\t(?:[\u2068\u2069]*(?:\1|You)[\u2068\u2069]*"
    r"(?: (?:created|added|deleted|changed|renamed|removed) .{0,80}\balbum\b.{0,120}\."
    r"| unsent a message\.| (?:joined|left) the (?:group|chat)\.| invited .{1,200} to the group\."
    r"|が.{0,80}(?:アルバム|グループ|ノート|メッセージの送信).{0,80}ました。?|\s?已.{0,40}(?:相簿|相册|收回訊息|群組).{0,40}"
    r"|\s?님이 .{0,40}(?:앨범|그룹).{0,40}습니다\.?|\s?(?:สร้าง|เพิ่ม).{0,40}อัลบั้ม.{0,40})"
    r"|アルバムを作成しました|メッセージの送信を取り消しました)\s*\Z"
    r'|[^\t\n]{1,60}\t"?\[(?:Poll|投票|Event|イベント|相簿|位置訊息|앨범)\]'
)
LINE_EMOJI = re.compile(r"\((?:emoji|絵文字|表情貼|이모티콘|อิโมจิ)\)")
