"""The chat templates of an export, in Jinja and in Go. They write the same tokens as `Tokenizer.chat_prompt`."""

import json
from collections.abc import Sequence
from string import Template

from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.published import ChatFormat, PublishedTokenizer
from lm.inference.chat_roles import ChatRoles

# A message is read before it is dropped. Otherwise llama.cpp would move its text into the next one.
JINJA = Template("""\
{%- set speakers = $speakers -%}
{%- set turns = messages -%}
{%- set dropped = $dropped -%}
{%- set tools = none if 'system' in dropped else tools -%}
{%- if tools and not (messages and messages[0]['role'] == 'system') -%}
  {%- set turns = [{'role': 'system', 'content': ''}] + messages -%}
{%- endif -%}
{%- if turns and turns[0]['role'] == 'system' -%}{{- $opening -}}{%- else -%}{{- $preamble -}}{%- endif -%}
{%- for message in turns -%}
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
  {%- if tools and loop.first -%}
    {%- set said.text = said.text + ('\\n\\n' if said.text else '') + '<tools>\\n' -%}
    {%- for tool in tools -%}{%- set said.text = said.text + (tool | tojson) + '\\n' -%}{%- endfor -%}
    {%- set said.text = said.text + '</tools>' -%}
  {%- endif -%}
  {%- for listed in message['tool_calls'] or [] -%}
    {%- set call = listed['function'] or listed -%}
    {%- set arguments = call['arguments'] if call['arguments'] is string else (call['arguments'] or {}) | tojson -%}
    {%- set written = '{"name": ' + (call['name'] | tojson) + ', "arguments": ' + arguments + '}' -%}
    {%- set said.text = said.text + ('\\n' if said.text else '') + '<tool_call>\\n' + written + '\\n</tool_call>' -%}
  {%- endfor -%}
  {%- if message['role'] not in dropped -%}
    {%- if message['role'] in speakers -%}
      {{- speakers[message['role']] -}}
    {%- elif $spells_roles -%}
      {{- $before + (message['role']$unmarked) + $after -}}
    {%- else -%}
      {{- raise_exception($no_such_speaker) -}}
    {%- endif -%}
    {%- set whole = (said.text$unmarked$trimmed) + $end_of_turn -%}
    {%- if message['role'] in $answerers -%}$begin_answer{{- whole -}}$end_answer{%- else -%}{{- whole -}}{%- endif -%}
    {{- $gap -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- speakers['assistant'] -}}{%- endif -%}""")
# These are Go's templates. Ollama finds the calls in a reply by their plain text.
OLLAMA_TOOLS = r'{{ "<tools>\n" }}{{ range $.Tools }}{{ json . }}{{ "\n" }}{{ end }}{{ "</tools>" }}'
OLLAMA_SYSTEM = Template("{{ if not .System }}{{ if .Tools }}$system$tools$end$default{{ end }}{{ end }}")
OLLAMA_TURN = Template("""\
{{ if eq .Role "system" }}$system{{ end }}{{ if eq .Role "user" }}$user{{ end }}\
{{ if eq .Role "assistant" }}$assistant{{ end }}{{ if eq .Role "tool" }}$tool{{ end }}\
{{ .Content }}{{ if and $$.Tools (eq $$turn 0) (eq .Role "system") }}{{ "\\n\\n" }}$tools{{ end }}\
{{ range $$call, $$_ := .ToolCalls }}{{ if or $$call $$message.Content }}{{ "\\n" }}{{ end }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}$end""")


def jinja_template(
    tokenizer: Tokenizer, roles: ChatRoles, names: Sequence[str], mark: str = "", marks_answers: bool = False
) -> str:
    """`names` spells each token. `mark` is a character that ends a token, and is kept out of the messages.

    `marks_answers` adds the tags, known only to transformers, that `return_assistant_tokens_mask` needs.
    """
    chat = _chat_format(tokenizer, names, mark)
    starts = _starts(tokenizer, roles, chat)
    before, after = chat.around_other_role
    values = vars(chat) | {
        "speakers": starts,
        "dropped": _dropped(tokenizer),
        "preamble": chat.preamble(None),
        "spells_roles": tokenizer.spells_roles,
        "before": before,
        "after": after,
        "no_such_speaker": f"This model has no such speaker. Choose from {', '.join(starts)}.",
        "answerers": [role for role, start in starts.items() if start == starts["assistant"]],
    }
    return JINJA.substitute(
        {name: _literal(value) for name, value in values.items()},
        unmarked=f" | replace({_literal(mark)}, '')" if mark else "",
        trimmed=" | trim" if chat.trims else "",
        begin_answer="{%- generation -%}" if marks_answers else "",
        end_answer="{%- endgeneration -%}" if marks_answers else "",
    )


def ollama_template(tokenizer: Tokenizer, roles: ChatRoles, names: Sequence[str]) -> str:
    """Write the Go template for Ollama, which itself puts in front the token that starts a prompt."""

    def write(text: str) -> str:
        return "{{ " + _literal(text) + " }}" if text else ""

    chat = _chat_format(tokenizer, names)
    starts = {role: chat.start(role) for role in ("system", "tool")} | _starts(tokenizer, roles, chat)
    texts = {role: write(start) for role, start in starts.items()}
    texts |= {"end": write(chat.end_of_turn + chat.gap), "tools": OLLAMA_TOOLS}
    opening = write(chat.opening.removeprefix("".join(names[id] for id in tokenizer.prompt_start[:1])))
    if "system" not in _dropped(tokenizer):
        default = "" if chat.default_system is None else "{{ else }}" + write(chat.turn("system", chat.default_system))
        opening += OLLAMA_SYSTEM.substitute(texts, default=default)
    turn = OLLAMA_TURN.substitute(texts)
    for role in _dropped(tokenizer):
        turn = '{{ if ne .Role "' + role + '" }}' + turn + "{{ end }}"
    return opening + "{{ range $turn, $message := .Messages }}" + turn + "{{ end }}" + texts["assistant"]


def _dropped(tokenizer: Tokenizer) -> list[str]:
    """Chat programs send these to any model. As in lm serve, one that has seen none does not read them."""
    return [role for role in ("system", "tool") if not tokenizer.takes(role)]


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
    others = {name: chat.start(name) for name in ("human", "gpt", "system", "tool") if tokenizer.knows(name)}
    return others | chat.starts | {"user": chat.start(roles.asks), "assistant": chat.start(roles.answers)}


def _literal(value: object) -> str:
    """Roles come from the training data. As JSON they are strings in Jinja and in Go, whatever they hold."""
    return json.dumps(value, ensure_ascii=False)
