"""Who asks and who answers in a chat with a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lm.data.speakers import ANYONE, ASSISTANT, SOMEONE, SYSTEM, TOOL, USER, Speakers, name_among, usual_name
from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.published import PublishedTokenizer
from lm.errors import UserError


@dataclass(frozen=True)
class ChatRoles:
    """The two speakers of a chat."""

    asks: str
    answers: str
    continues: str | None  # the speaker whose turn a plain prompt starts; None for an imported model

    def describe(self) -> str:
        return f"You speak as {self.asks}, and the model answers as {self.answers}."

    def speaker_of(self, message: Mapping[str, Any], tokenizer: Tokenizer) -> str:
        """Return the speaker that the model reads a message as.

        A tool's `name` is that of its function, and no speaker. A model of a chat log reads an unknown user as
        `someone`, who stands for its rare speakers, or else as the speaker who asks.
        """
        role, name = message["role"], message.get("name")
        if not name or role == TOOL:
            return self.own_name(role, tokenizer)
        if usual_name(role) == USER and takes_strangers(tokenizer) and not tokenizer.knows(name):
            return SOMEONE if SOMEONE in tokenizer.roles else self.asks
        return self.own_name(name, tokenizer)

    def own_name(self, name: str, tokenizer: Tokenizer) -> str:
        """Return the model's own name for a speaker. Chat programs say user and assistant to every model."""
        usual = usual_name(name)
        if not tokenizer.knows(name):
            if usual in (USER, ASSISTANT):
                return self.asks if usual == USER else self.answers
            # A published model was taught these two, though its format need not list them.
            if usual in (SYSTEM, TOOL) and tokenizer.spells_roles:
                return usual
        return _known(name, tokenizer)


def choose_roles(
    tokenizer: Tokenizer, speakers: Speakers = ANYONE, asks: str | None = None, answers: str | None = None
) -> ChatRoles:
    """Choose who asks and who answers, unless the caller names them."""
    if not tokenizer.roles:
        raise UserError("This model was not trained on chats. Give it a plain prompt, or fine-tune it on chats.")
    masked = [name_among(role, tokenizer.roles) for role in speakers.masked]
    present = [role for role in tokenizer.roles if role in speakers.present]  # The others are its parent's.
    roles = present if len(present) > 1 else tokenizer.roles
    candidates = [role for role in roles if usual_name(role) not in (SYSTEM, TOOL)] or roles
    if speakers.is_ranked:  # `someone` stands for many people, so it ranks last however much text it has.
        ranks = {role: rank for rank, role in enumerate(speakers.present) if role != SOMEONE}
        candidates.sort(key=lambda role: ranks.get(role, len(speakers.present)))
    if answers is None:
        # Before lm 0.4, speakers were not ranked by their text. In such a model, the first to speak asks.
        asker = name_among(USER, candidates) if speakers.is_ranked else _asker(candidates, masked)
        others = [role for role in candidates if role != asker]
        trained = [role for role in (*others, *candidates, *tokenizer.roles) if role not in masked]
        answers = min(trained or candidates, key=lambda role: usual_name(role) != ASSISTANT or role not in candidates)
    answers = _known(answers, tokenizer)
    if asks is None:
        asks = _asker([role for role in candidates if role != answers] or candidates, masked)
    asks = _known(asks, tokenizer)
    continues = answers if asks in masked else asks
    return ChatRoles(asks, answers, None if isinstance(tokenizer, PublishedTokenizer) else continues)


def takes_strangers(tokenizer: Tokenizer) -> bool:
    return SOMEONE in tokenizer.roles or tokenizer.reads_mentions


def is_dropped(role: str, tokenizer: Tokenizer) -> bool:
    """Chat programs send system and tool messages to any model. One that has seen none does not read them."""
    return usual_name(role) in (SYSTEM, TOOL) and not tokenizer.takes(role)


def plain_start(tokenizer: Tokenizer, roles: ChatRoles | None) -> list[int]:
    """Return the tokens that come before a prompt that is not a chat."""
    if roles is None or roles.continues is None:
        return tokenizer.prompt_start
    return tokenizer.prompt_start + tokenizer.turn_start(roles.continues)


def _asker(speakers: list[str], masked: Sequence[str]) -> str:
    """Choose the user, or else a masked speaker, or else the first speaker."""
    return min(speakers, key=lambda role: (usual_name(role) != USER, role not in masked))


def _known(name: str, tokenizer: Tokenizer) -> str:
    if not tokenizer.knows(name):
        raise UserError(f"This model has no speaker {name!r:.100}. Choose from {', '.join(tokenizer.roles)}.")
    return name_among(name, tokenizer.roles)
