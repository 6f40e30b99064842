"""`Tokenizer.chat_prompt` as other programs' templates."""

import json
from collections.abc import Sequence
from string import Template

from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.published import ChatFormat, PublishedTokenizer
from lm.inference.chat_roles import ChatRoles

JINJA = Template("""\
{%- set speakers = $speakers -%}
$preamble
{%- for message in messages -%}
  {%- set said = namespace(text='') -%}
  {%- if message['content'] is string -%}
    {%- set said.text = message['content'] -%}
  {%- elif message['content'] -%}
    {%- for part in message['content'] -%}
      {%- set text = part if part is string else part['text'] -%}
      {%- if text is not string -%}{{- raise_exception('This model reads only text.') -}}{%- endif -%}
      {%- set said.text = said.text + text -%}
    {%- endfor -%}
  {%- endif -%}
  {%- if message['role'] in speakers -%}
    {{- speakers[message['role']] -}}
  {%- else -%}
    $stranger
  {%- endif -%}
  $said
{%- endfor -%}
{%- if add_generation_prompt -%}$prompt{%- endif -%}""")


def jinja_template(
    tokenizer: Tokenizer, roles: ChatRoles, names: Sequence[str], mark: str = "", marks_answers: bool = False
) -> str:
    """`names` spells each token. `mark` is a character that ends a token, and is kept out of the messages.

    `marks_answers` adds the tags, known only to transformers, that `return_assistant_tokens_mask` needs.
    """
    chat = _chat_format(tokenizer, names, mark)
    starts = _starts(tokenizer, roles, chat)
    unmarked = f" | replace({_literal(mark)}, '')" if mark else ""
    before, after = chat.around_other_role
    stranger = _write(before) + "{{- message['role']" + unmarked + " -}}" + _write(after)
    if not tokenizer.spells_roles:
        message = _literal(f"This model has no such speaker. Choose from {', '.join(starts)}.")
        refusal = "{{- raise_exception(" + message + ") -}}"
        # llama.cpp tries these two on every template, and stops at an error.
        stranger = _either("message['role'] in ['system', 'tool']", stranger, refusal)
    trimmed = " | trim" if chat.trims else ""
    said = "{{- said.text" + unmarked + trimmed + " -}}" + _write(chat.end_of_turn)
    if marks_answers:
        answerers = _literal([role for role, start in starts.items() if start == starts["assistant"]])
        said = _either(f"message['role'] in {answerers}", "{%- generation -%}" + said + "{%- endgeneration -%}", said)
    preamble = _write(chat.opening)
    if chat.default_system is not None:
        preamble = _either("messages and messages[0]['role'] == 'system'", preamble, _write(chat.preamble(None)))
    said += _write(chat.gap)
    prompt = _write(starts["assistant"])
    return JINJA.substitute(speakers=_literal(starts), preamble=preamble, stranger=stranger, said=said, prompt=prompt)


def ollama_template(tokenizer: Tokenizer, roles: ChatRoles, names: Sequence[str]) -> str:
    """A Go template. Ollama puts the token that starts a prompt in front itself."""

    def write(text: str) -> str:
        return "{{ " + _literal(text) + " }}" if text else ""

    chat = _chat_format(tokenizer, names)
    starts = {"system": chat.start("system")} | _starts(tokenizer, roles, chat)
    opening = write(chat.opening.removeprefix("".join(names[id] for id in tokenizer.prompt_start[:1])))
    if chat.default_system is not None:
        opening += "{{ if not .System }}" + write(chat.turn("system", chat.default_system)) + "{{ end }}"
    choice = "".join(
        '{{ if eq .Role "' + role + '" }}' + write(starts[role]) + "{{ end }}"
        for role in ("system", "user", "assistant")
    )
    turn = choice + "{{ .Content }}" + write(chat.end_of_turn + chat.gap)
    return opening + "{{ range .Messages }}" + turn + "{{ end }}" + write(starts["assistant"])


def _chat_format(tokenizer: Tokenizer, names: Sequence[str], mark: str = "") -> ChatFormat:
    if isinstance(tokenizer, PublishedTokenizer) and tokenizer.chat:
        return tokenizer.chat
    return ChatFormat(
        opening=names[tokenizer.eod_id],
        starts={role: names[tokenizer.role_id(role)] for role in tokenizer.roles},
        end_of_turn="\n\n" if tokenizer.end_of_turn_id is None else names[tokenizer.end_of_turn_id],
        around_other_role=("", ":\n" + mark),
    )


def _starts(tokenizer: Tokenizer, roles: ChatRoles, chat: ChatFormat) -> dict[str, str]:
    """Chat programs always say user and assistant, so those stand for whoever asks and answers in this model."""
    others = {name: chat.start(name) for name in ("human", "gpt", "system") if tokenizer.knows(name)}
    return others | chat.starts | {"user": chat.start(roles.asks), "assistant": chat.start(roles.answers)}


def _either(condition: str, then: str, otherwise: str) -> str:
    return "{%- if " + condition + " -%}" + then + "{%- else -%}" + otherwise + "{%- endif -%}"


def _write(text: str) -> str:
    return "{{- " + _literal(text) + " -}}" if text else ""


def _literal(value: object) -> str:
    """Roles come from the training data. As JSON they are strings in Jinja and in Go, whatever they hold."""
    return json.dumps(value, ensure_ascii=False)
