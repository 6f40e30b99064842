"""`Tokenizer.encode_chat`, after an end-of-document token, as other programs' templates."""

import json
from collections.abc import Sequence

from lm.data.tokenizer import Tokenizer
from lm.inference.language_model import chat_roles


def speaker_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """Chat programs always say user and assistant, so those stand for whoever asks and answers in this model."""
    asks, answers = chat_roles(tokenizer)
    roles = {"user": asks, "assistant": answers} | {role: role for role in tokenizer.roles}
    return {name: tokenizer.role_id(role) for name, role in roles.items()}


def jinja_template(tokenizer: Tokenizer, names: Sequence[str], mark: str = "") -> str:
    """`names` spells each token. `mark` is a character that ends a token, and is kept out of the messages."""
    speakers = {role: names[id] for role, id in speaker_ids(tokenizer).items()}
    text = f" | replace({_literal(mark)}, '')" if mark else ""
    spelt_out = _literal(":\n" + mark)
    turn_end = "\n\n" if tokenizer.end_of_turn_id is None else names[tokenizer.end_of_turn_id]
    reply = names[tokenizer.role_id(chat_roles(tokenizer)[1])]
    return "\n".join(
        [
            "{%- set speakers = " + _literal(speakers) + " -%}",
            "{{- " + _literal(names[tokenizer.eod_id]) + " -}}",
            "{%- for message in messages -%}",
            "  {%- if message['role'] in speakers -%}",
            "    {{- speakers[message['role']] -}}",
            "  {%- else -%}",
            "    {{- message['role']" + text + " -}}{{- " + spelt_out + " -}}",
            "  {%- endif -%}",
            "  {{- message['content']" + text + " -}}{{- " + _literal(turn_end) + " -}}",
            "{%- endfor -%}",
            "{%- if add_generation_prompt -%}{{- " + _literal(reply) + " -}}{%- endif -%}",
        ]
    )


def ollama_template(tokenizer: Tokenizer, names: Sequence[str]) -> str:
    """A Go template. Ollama puts the first token in front itself, and the names of control tokens need no quoting."""
    speakers = {role: names[id] for role, id in speaker_ids(tokenizer).items()}
    turn_end = "\n\n" if tokenizer.end_of_turn_id is None else names[tokenizer.end_of_turn_id]
    starts = {role: speakers.get(role, f"{role}:\n") for role in ("system", "user", "assistant")}
    choice = "".join('{{ if eq .Role "' + role + '" }}' + start + "{{ end }}" for role, start in starts.items())
    return "{{ range .Messages }}" + choice + "{{ .Content }}" + turn_end + "{{ end }}" + starts["assistant"]


def _literal(value: object) -> str:
    """Roles come from the training data. As JSON they are Jinja strings, whatever they hold."""
    return json.dumps(value, ensure_ascii=False)
