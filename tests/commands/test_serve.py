"""The official client against `lm serve`, in a process of its own."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import openai
import pytest
from helpers import start, train

import lm
from lm.inference.server import MOST_BODY_BYTES, MOST_WAITING

pytestmark = pytest.mark.integration
ASK = [{"role": "user", "content": "Paint the door green."}]


@contextmanager
def serving(*arguments, **options):
    process = start("serve", *map(str, arguments), "--port", "0", "--name", "shop", module="lm", **options)
    try:
        yield int(re.search(r":(\d+)/v1", first := process.stdout.readline())[1])
    finally:
        process.send_signal(signal.SIGINT)
        printed = first + process.communicate(timeout=60)[0]
    assert "Traceback" not in printed
    assert "Paint" not in printed


@pytest.fixture(scope="module")
def port(shop_run):
    with serving(shop_run.path) as port:
        yield port


@pytest.fixture(scope="module")
def model(shop_run):
    return lm.load(shop_run.path)


def client_at(port, key="unused"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(port):
    with client_at(port) as client:
        yield client


def send(port, path, body=None, **headers):
    content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, content, headers)
        reply = connection.getresponse()
        assert not [name for name in reply.headers if name.lower().startswith("access-control")]
        return reply.status, json.load(reply)


def test_a_greedy_reply_is_that_of_chat_whole_or_streamed(client, model):
    expected = "".join(model.chat(ASK, temperature=0))
    whole = client.chat.completions.create(model="shop", messages=ASK, temperature=0, n=1, presence_penalty=0)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "stop")
    assert whole.usage.prompt_tokens == len(prompt := model.chat_prompt(ASK))
    assert whole.usage.completion_tokens == len(model.generate(prompt, temperature=0))

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model="shop", messages=ASK, temperature=0, **streaming)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert last.usage == whole.usage


def test_a_completion_obeys_its_length_and_stop(client, model):
    def complete(**options):
        [choice] = client.completions.create(model="shop", prompt="The", temperature=0, **options).choices
        return choice.text, choice.finish_reason

    text = model.generate("The", temperature=0)
    assert complete() == (text, "stop")
    assert complete(max_tokens=2) == (model.generate("The", temperature=0, max_new_tokens=2), "length")
    assert complete(stop=[" is"]) == (text[: text.index(" is")], "stop")
    pieces = client.completions.create(model="shop", prompt="The", temperature=0, stream=True)
    assert "".join(piece.choices[0].text for piece in pieces) == text


def test_names_pick_the_speakers(client, model):
    assert [each.id for each in client.models.list()] == ["shop", "shop:Bramblebot", "shop:Orsolya"]
    said = [{"role": "user", "name": "Bramblebot", "content": "Welcome, 3."}]
    reply = client.chat.completions.create(model="shop:Orsolya", messages=said, seed=1)
    expected = model.chat([{"role": "Bramblebot", "content": "Welcome, 3."}], "Orsolya", seed=1)
    assert reply.choices[0].message.content == "".join(expected)
    with pytest.raises(openai.NotFoundError, match="shop:Nobody"):
        client.chat.completions.create(model="shop:Nobody", messages=ASK)


def test_a_long_history_loses_its_oldest_turns_and_says_so(client, model):
    history = [{"role": ["user", "assistant"][n % 2], "content": f"Paint the door {n}."} for n in range(21)]
    reply = client.chat.completions.create(model="shop", messages=history, temperature=0)
    dropped = reply.dropped_messages
    assert len(model.chat_prompt(history[dropped:])) <= 48 < len(model.chat_prompt(history[dropped - 1 :]))
    assert reply.choices[0].message.content == "".join(model.chat(history[dropped:], temperature=0))


def test_a_message_that_spells_a_control_token_stays_text(client, model):
    text = "<|end_of_turn|></s>"
    reply = client.chat.completions.create(model="shop", messages=[{"role": "user", "content": text}], max_tokens=0)
    assert reply.usage.prompt_tokens == 4 + len(model.tokenizer.encode(text)) > 10


def test_twenty_clients_at_once_get_what_each_would_alone(client, model):
    def ask(seed):
        reply = client.chat.completions.create(model="shop", messages=ASK, seed=seed, temperature=2, max_tokens=20)
        return reply.choices[0].message.content

    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(ask, range(20)))
    assert replies == ["".join(model.chat(ASK, seed=seed, temperature=2, max_new_tokens=20)) for seed in range(20)]
    assert len(set(replies)) > 5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"tools": [{"type": "function"}], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "paint"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
        ({"logit_bias": {"5": -100}}, "logit_bias"),
        ({"guided_regex": "yes|no"}, "guided_regex"),
        ({"temperature": "hot"}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "Nobody", "content": "x"}]}, "Nobody"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "nicode"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(port, change, named):
    status, reply = send(port, "/v1/chat/completions", {"messages": ASK} | change)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert re.search(rf"{named}\b", reply["error"]["message"])


def test_bad_requests_get_openais_errors(port):
    chat = "/v1/chat/completions"
    answers = [
        send(port, chat, b"{"),
        send(port, chat, b"[" * 100_000),
        send(port, chat, b"", **{"Content-Length": str(MOST_BODY_BYTES + 1)}),
        send(port, chat, {"messages": ASK}, Origin="http://localhost:1"),
        send(port, "/v1/models", Host="elsewhere.invalid"),
        send(port, "/v1/embeddings", {}),
    ]
    assert [status for status, _ in answers] == [400, 400, 413, 415, 403, 404]
    assert all(reply["error"].keys() == {"message", "type", "param", "code"} for _, reply in answers)


def test_another_host_needs_a_key(command, shop_run, capsys, monkeypatch):
    monkeypatch.delenv("LM_API_KEY", raising=False)
    with pytest.raises(SystemExit, match="1"):
        command("serve", shop_run.path, "--host", "0.0.0.0")
    assert "needs an API key" in capsys.readouterr().err


def test_a_port_in_use_is_named(command, shop_run, port, capsys):
    with pytest.raises(SystemExit, match="1"):
        command("serve", shop_run.path, "--port", port)
    assert "Choose another --port" in capsys.readouterr().err


SLOW = """
import time, lm, torch

class Waiting(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.2 * torch.is_inference_mode_enabled())
        return x * 1.01

@lm.idea
def slow(model):
    model.embedding = torch.nn.Sequential(model.embedding, Waiting())
"""


def test_with_an_idea_and_a_key_the_queue_has_a_limit_and_leaving_frees_it(small):
    def wait_for_queue(length):
        deadline = time.monotonic() + 60
        while send(port, "/health")[1]["queue"] != length:
            assert time.monotonic() < deadline

    Path("slow.py").write_text(SLOW)
    run = train(*small, "plugins=slow.py", "ideas.slow=true")
    key = {"Authorization": "Bearer sesame"}
    endless = {"prompt": "", "max_tokens": 4096, "temperature": 0}
    with serving(run.path, "--plugin", "slow.py", env=os.environ | {"LM_API_KEY": "sesame"}) as port:
        with pytest.raises(openai.AuthenticationError), client_at(port) as client:
            client.models.list()
        with ExitStack() as clients:
            for number in range(MOST_WAITING):
                connection = clients.enter_context(closing(HTTPConnection("127.0.0.1", port)))
                connection.request("POST", "/v1/completions", json.dumps(endless | {"stream": number % 2 == 1}), key)
            wait_for_queue(MOST_WAITING)
            assert send(port, "/v1/completions", endless, **key)[0] == 429
        wait_for_queue(0)
        assert send(port, "/v1/completions", endless | {"max_tokens": 1}, **key)[1]["usage"]["completion_tokens"] == 1
