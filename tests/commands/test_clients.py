"""What ready-made clients send, to the model of an export. The fields are theirs, and the texts our own."""

import json
import threading

import pytest
from starlette.testclient import TestClient

import lm
from lm.console import say_once
from lm.data.config import DataConfig
from lm.data.encoding import encode_for_scoring
from lm.data.tokenizers.base import Tokenizer
from lm.inference.language_model import LanguageModel
from lm.inference.openai_api import MOST_DEPTH, MOST_TOKENS, ServedModel
from lm.inference.server import Server


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


LOOK = said("user", "Look")
RULES = said("system", "You are a bot. Keep it short.")
CLOCK = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}
# llmcord.py, July 2026. It puts its author's id before a user's message.
LLMCORD = {"model": "bot", "stream": True, "messages": [RULES, said("user", "<@301234567890123456>: Look")]}
# SillyTavern 1.12, with the source Custom and the preset Default. The model's name is empty until one is typed.
SILLYTAVERN = {
    "messages": [
        RULES,
        said("system", "[Example Chat]"),
        said("system", "Where to?", name="example_user"),
        said("system", "The hills.", name="example_assistant"),
        said("system", "[Start a new Chat]"),
        said("assistant", "Hi"),
        LOOK,
    ],
    **{"model": "", "temperature": 1, "max_tokens": 300, "stream": True},
    **{"presence_penalty": 0, "frequency_penalty": 0, "top_p": 1, "logit_bias": {}},
}
# Open WebUI offers its own tools in utils/middleware.py. Then routers/tasks.py asks for a title, in one long message.
OPEN_WEBUI = {"model": "bot", "stream": True, "messages": [LOOK], "tools": [CLOCK]}
TITLE = said("user", "Give this chat a title. " * 50)
OPEN_WEBUI_TITLE = {"model": "bot", "stream": False, "messages": [TITLE], "max_completion_tokens": 1000}


@pytest.fixture(scope="module")
def model(club_run):
    return lm.load(club_run.path)


def client_of(model):
    return TestClient(Server(ServedModel(model, "bot"), None).app, base_url="http://127.0.0.1")


@pytest.fixture(scope="module")
def client(model):
    with client_of(model) as client:
        yield client


def ask(client, body):
    """The reply's first object, with the whole text."""
    response = client.post("/v1/chat/completions", json={"messages": [LOOK], "seed": 0} | body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json() | {"text": response.json()["choices"][0]["message"]["content"]}
    *events, end = (line.removeprefix("data: ") for line in response.text.splitlines() if line)
    chunks = list(map(json.loads, events))
    assert end == "[DONE]"
    assert chunks[-1]["choices"][0]["finish_reason"]
    return chunks[0] | {"text": "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "read", "options", "named"),
    [
        (LLMCORD, LLMCORD["messages"][1:], {}, ["system"]),
        (SILLYTAVERN, SILLYTAVERN["messages"][-2:], {"temperature": 1}, ["system"]),
        (OPEN_WEBUI, [LOOK], {}, ["tools"]),
        (OPEN_WEBUI_TITLE, [TITLE], {}, ["start of the last message"]),
        ({"messages": [said("system", ""), LOOK]}, [LOOK], {}, ["system"]),
        ({"messages": [LOOK, said("developer", [{"type": "text", "text": "Hm"}])]}, [LOOK], {}, ["developer"]),
        ({"messages": [RULES]}, [], {}, ["system"]),
        ({"messages": [LOOK, said("tool", "noon", tool_call_id="1")]}, [LOOK], {}, ["tool"]),
        ({"messages": [LOOK | {"name": "Nobody", "id": "7"}]}, [LOOK | {"name": "Nobody"}], {}, ["messages.id"]),
        ({"best_of": 3}, [LOOK], {"best_of": 3}, []),
        ({"max_tokens": 32000}, [LOOK], {}, [f"max_tokens at {MOST_TOKENS}"]),
        ({"max_tokens": -1, "max_completion_tokens": 2}, [LOOK], {"max_new_tokens": 2}, []),
        ({"tools": [CLOCK], "tool_choice": "auto", "metadata": {"chat": "1"}}, [LOOK], {}, ["tools", "metadata"]),
        ({"user": "7", "n": 1, "tools": [], "logprobs": False, "stop": None}, [LOOK], {}, []),
        ({"top_k": -1, "temperature": 2}, [LOOK], {"top_k": 0, "temperature": 2}, []),
        ({"top_p": 0}, [LOOK], {"temperature": 0}, []),
    ],
)
def test_a_request_that_can_be_answered_is_and_the_rest_is_named(client, model, body, read, options, named, stream):
    reply = ask(client, body | {"stream": stream})
    assert reply["text"] == "".join(model.chat(read, seed=0, **options)) != ""
    assert reply["dropped_messages"] == len(body.get("messages", read)) - len(read)
    assert all(name in warning for name, warning in zip(named, reply["warnings"], strict=True))


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_reaches_the_model(client, model, name):
    plain = {"temperature": 3, "max_tokens": 30}
    expected = "".join(model.chat([LOOK], seed=0, temperature=3, max_new_tokens=30, **{name: -2}))
    assert ask(client, plain | {name: -2})["text"] == expected != ask(client, plain)["text"]


def test_the_log_names_each_thing_once_and_quotes_no_message(client, capsys):
    say_once.cache_clear()
    for body in LLMCORD, SILLYTAVERN, OPEN_WEBUI, OPEN_WEBUI | {"messages": [RULES, LOOK | {"name": "Nobody"}]}:
        ask(client, body)
    log = capsys.readouterr().err
    assert [log.count(word) for word in ("system", "tools", "\n", "short", "Look", "Nobody")] == [1, 1, 2, 0, 0, 0]


def test_a_model_of_no_log_ignores_a_strangers_name_and_says_so(shop_run):
    with client_of(lm.load(shop_run.path)) as client:
        reply = ask(client, {"messages": [LOOK | {"name": "Nobody"}]})
        assert reply["text"] == ask(client, {})["text"]
    [warning] = reply["warnings"]
    assert "name" in warning
    assert "Nobody" not in warning


def test_a_system_message_stays_where_the_model_knows_one_and_has_room(model):
    tokenizer = model.tokenizer.with_roles(["system"])
    served = ServedModel(LanguageModel(model.model, tokenizer, model.speakers), "bot")
    short, history = said("system", "Hi"), [LOOK] * 100
    kept = served._latest([short, *history], None)
    assert kept == [short, *history[: len(kept) - 1]]
    assert len(served.model.chat_prompt(kept)) <= 48 < len(served.model.chat_prompt([*kept, LOOK]))
    assert served._latest([TITLE | {"role": "system"}, LOOK], None) == [LOOK]


def test_a_long_history_is_tokenized_in_part_and_off_the_event_loop(client, monkeypatch):
    threads = []
    encode = Tokenizer.encode_stretches
    monkeypatch.setattr(
        Tokenizer, "encode_stretches", lambda *given: threads.append(threading.get_ident()) or encode(*given)
    )
    ask(client, {"messages": [LOOK] * 5000})
    assert 0 < len(threads) < 200
    assert client.portal.call(threading.get_ident) not in threads


@pytest.mark.parametrize("depth", [MOST_DEPTH + 1, 500, 100_000])
@pytest.mark.parametrize("place", ['"metadata": %s', '"messages": [{"role": "assistant", "tool_calls": [{"x": %s}]}]'])
def test_nesting_has_a_stated_limit(client, place, depth):
    def post(field, depth):
        body = '{"messages": [{"role": "user"}], ' + field % ("[" * (depth - 1) + "]" * (depth - 1)) + "}"
        return client.post("/v1/chat/completions", content=body)

    refused = post(place, depth)
    assert refused.status_code == 400
    assert f"more than {MOST_DEPTH} levels" in refused.text
    assert post('"metadata": %s', MOST_DEPTH).status_code == 200


def test_a_stranger_is_someone_to_a_model_that_has_met_rare_speakers(model):
    tokenizer = model.tokenizer.with_roles(["someone"])
    prompt = LanguageModel(model.model, tokenizer, model.speakers).chat_prompt([LOOK | {"name": "+1 202 555 0100"}])
    assert prompt == tokenizer.chat_prompt([("someone", "Look")], "Blue")


@pytest.mark.parametrize("text", ["<@7> <#8> <:wave:9> https://example.com/a", " a@example.org +12025550100\r\nok "])
def test_a_message_gets_the_tokens_that_it_would_have_in_an_export(client, model, tmp_path, text):
    rows = [{"time": "2024-03-01 10:00", "speaker": name, "text": text} for name in ("Grey", "Red")]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trained, *_ = encode_for_scoring(DataConfig(path=str(tmp_path / "log.jsonl")), model.tokenizer)
    messages = [said("user", text, name="\u200eＧrey"), said("user", text)]
    assert model.chat_prompt(messages)[:-1] == trained.tolist()
    assert ask(client, {"messages": messages[1:]})["usage"]["prompt_tokens"] == len(model.chat_prompt(messages[1:]))


def test_a_plain_prompt_is_prepared_too_and_other_models_read_text_as_it_is(model, shop_run):
    assert model.plain_prompt("at https://example.com ") == model.plain_prompt("at <|link|> ")
    shop = lm.load(shop_run.path)
    text = " <@1> https://example.com"
    assert shop.chat_prompt([said("user", text)]) == shop.tokenizer.chat_prompt([("Orsolya", text)], "Bramblebot")
