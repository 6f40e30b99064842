"""Who answers, in a model whose trained speaker greets first."""

import json
import re
import shutil
import subprocess

import pytest
import torch
from gguf import GGUFReader
from helpers import random_ids
from transformers import AutoTokenizer

import lm
from lm.cli import main
from lm.console import say_once
from lm.data.speakers import Speakers
from lm.inference.chat_roles import choose_roles
from lm.inference.generation import Sampling

ORDER = "Paint the door green."


def test_the_trained_speaker_answers_and_is_named(shop_run, tmp_path, capsys):
    moved = shutil.copytree(shop_run.model, tmp_path / "moved")
    main(["generate", str(moved), "--chat", "--prompt", ORDER, "--temperature", "0"])
    shown = capsys.readouterr()
    assert re.fullmatch(r"Bramblebot: The \w+ is \w+ now.\n", shown.out)
    assert "You speak as Orsolya, and the model answers as Bramblebot" in shown.err


@pytest.mark.parametrize(("asker", "role"), [("Orsolya", None), ("user", None), ("user", "assistant")])
def test_user_and_assistant_stand_for_its_speakers(shop_run, asker, role):
    model = lm.load(shop_run.path)
    reply = "".join(model.chat([{"role": asker, "content": ORDER}], role, seed=0, temperature=3))
    ids = model.tokenizer.chat_prompt([("Orsolya", ORDER)], "Bramblebot")
    expected = b"".join(map(model.tokenizer.token_bytes, model.generate(ids, seed=0, temperature=3)))
    assert expected.decode(errors="replace").startswith(reply)
    assert reply


def test_a_plain_prompt_starts_a_trained_turn(shop_run, tmp_path, capsys):
    folder = shutil.copytree(shop_run.model, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    settings["provenance"]["masked_roles"] = ["Bramblebot"]  # now the first speaker is the masked one
    (folder / "config.json").write_text(json.dumps(settings))
    main(["generate", str(folder), "--max-new-tokens", "1"])
    assert "continues the text as Orsolya" in capsys.readouterr().err
    model = lm.load(folder)
    ids = [model.tokenizer.eod_id, model.tokenizer.role_id("Orsolya")]
    text = model.generate(temperature=0)
    assert text
    assert model.tokenizer.decode(model.generate(ids, temperature=0)).startswith(text)


def test_a_moved_model_is_scored_on_its_trained_turns(shop_run, tmp_path, command):
    moved = shutil.copytree(shop_run.model, tmp_path / "moved")
    data = "--data", shop_run.config()["data"]["path"], "--json"
    assert json.loads(command("eval", moved, *data)) == json.loads(command("eval", shop_run.path, *data))


@pytest.mark.parametrize(
    ("flags", "asks", "answers"),
    [([], "Orsolya", "Bramblebot"), (["--roles", "Bramblebot", "Orsolya"], "Bramblebot", "Orsolya")],
)
def test_an_export_answers_as_the_chosen_speaker(shop_run, tmp_path, command, flags, asks, answers):
    assert f"answers as {answers}" in command("export", shop_run.path, "--to", "hf", "--out", tmp_path / "hf", *flags)
    ours, theirs = lm.load(shop_run.path).tokenizer, AutoTokenizer.from_pretrained(tmp_path / "hf")
    written = theirs.apply_chat_template([{"role": "user", "content": ORDER}], add_generation_prompt=True)
    assert written.input_ids == ours.chat_prompt([(asks, ORDER)], answers)
    assert theirs.encode("") == [ours.eod_id, ours.role_id("Bramblebot")]
    with pytest.raises(Exception, match="Choose from Bramblebot, Orsolya"):
        theirs.apply_chat_template([{"role": "Orsola", "content": ORDER}])


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is not on the PATH")
def test_llama_cpp_answers_as_the_trained_speaker(shop_run, tmp_path, command):
    command("export", shop_run.path, "--to", "gguf", "--out", tmp_path / "gguf")
    flags = "--jinja", "--single-turn", "--temp", "0", "-t", "1", "-n", "12", "--simple-io", "-p", ORDER
    arguments = ["llama-completion", "--model", tmp_path / "gguf" / "model.gguf", *flags]
    # The program prints from a thread that it may exit ahead of.
    runs = (subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, check=True) for _ in range(40))
    assert any(re.search(rb"The \w+ is", run.stdout) for run in runs)
    assert (tmp_path / "gguf" / "Modelfile").read_text().count('{{ end }}{{ "<|role:Bramblebot|>" }}"""') == 1


@pytest.mark.parametrize(
    "arguments",
    [
        "generate RUN --chat --prompt hi --roles Orsolya Bramble",
        "generate RUN --chat --prompt hi --roles Orsola Bramblebot",
        "generate RUN --chat --prompt hi --system Hello",
        "export RUN --to gguf --out RUN/gguf --roles Orsolya Bramble",
    ],
)
def test_an_unknown_speaker_is_refused_with_the_list(shop_run, capsys, arguments):
    with pytest.raises(SystemExit, match="1"):
        main([argument.replace("RUN", str(shop_run.path)) for argument in arguments.split()])
    output, message = capsys.readouterr()
    assert (output, message.count("\n")) == ("", 1)
    assert "Bramblebot, Orsolya" in message


@pytest.mark.parametrize(("asker", "role"), [("Orsola", None), ("Orsolya", "system"), ("Orsolya", "Bramble")])
def test_python_refuses_an_unknown_speaker_too(shop_run, asker, role):
    with pytest.raises(lm.UserError, match="Choose from Bramblebot, Orsolya"):
        lm.load(shop_run.path).chat([{"role": asker, "content": ORDER}], role)


def test_python_drops_a_system_message_as_the_server_does(shop_run, capsys):
    say_once.cache_clear()
    model, order = lm.load(shop_run.path), {"role": "user", "content": ORDER}
    assert model.chat_prompt([{"role": "system", "content": "Be brief."}, order]) == model.chat_prompt([order])
    assert "Dropped system messages" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("roles", "masked", "expected"),
    [
        ("system user assistant tool", "", "user assistant"),
        ("system assistant user", "system user", "user assistant"),
        ("human gpt", "user", "human gpt"),
        ("user assistant", "assistant", "assistant user"),
        ("user assistant observation", "observation", "user assistant"),
        ("Ann Bo", "", "Ann Bo"),
        ("Ann Bo", "Bo", "Bo Ann"),
        ("Ann Bo Cy", "Ann Bo", "Ann Cy"),
        ("user tool Bo", "user", "user Bo"),
        ("Ann", "", "Ann Ann"),
    ],
)
def test_the_speakers_of_a_model_that_did_not_rank_them(trained_run, roles, masked, expected):
    tokenizer = lm.load(trained_run.path).tokenizer.with_roles(roles.split())
    chosen = choose_roles(tokenizer, Speakers((), masked.split(), is_ranked=False))
    assert [chosen.asks, chosen.answers] == expected.split()


@pytest.mark.parametrize(
    ("by_text", "masked", "expected"),
    [
        ("Cy Bo Ann", "", "Bo Cy"),
        ("Ann Bo Cy", "", "Bo Ann"),
        ("Cy Ann Bo", "Cy", "Cy Ann"),
        ("someone Bo Cy", "", "Cy Bo"),
        ("someone Bo", "", "someone Bo"),
        ("system user observation assistant", "", "user assistant"),
        ("system user Bo", "", "user Bo"),
        ("user assistant", "assistant", "assistant user"),
        ("Ann", "", "Ann Ann"),
    ],
)
def test_the_trained_speaker_with_the_most_text_answers(trained_run, by_text, masked, expected):
    tokenizer = lm.load(trained_run.path).tokenizer.with_roles(sorted(by_text.split()))
    chosen = choose_roles(tokenizer, Speakers(by_text.split(), masked.split()))
    assert [chosen.asks, chosen.answers] == expected.split()


def test_a_chat_and_an_export_say_who_answers_and_how_to_change_it(club_run, tmp_path, capsys):
    main(["generate", str(club_run.path), "--chat", "--prompt", "Look", "--max-new-tokens", "1"])
    main(["export", str(club_run.path), "--to", "gguf", "--out", str(tmp_path / "gguf")])
    for shown in capsys.readouterr():
        assert re.search("You speak as Red, and the model answers as Blue. .* --roles YOU MODEL", shown)


def test_a_model_from_an_earlier_release_keeps_its_speaker(club_run, tmp_path):
    folder = shutil.copytree(club_run.model, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    del settings["provenance"]["roles_ranked"]
    (folder / "config.json").write_text(json.dumps(settings))
    model = lm.load(folder)
    assert [model.roles.asks, model.roles.answers] == model.tokenizer.roles[:2] == ["Red", "Grey"]


def test_the_speakers_that_fine_tuning_has_left_behind_do_not_answer(trained_run):
    tokenizer = lm.load(trained_run.path).tokenizer.with_roles(["user", "assistant", "Ann", "Bo"])
    chosen = choose_roles(tokenizer, Speakers(["Bo", "Ann"]))
    assert (chosen.asks, chosen.answers) == ("Ann", "Bo")


def test_a_placeholder_is_never_among_the_tokens_that_a_gguf_file_lets_be_drawn(club_run, tmp_path, command):
    command("export", club_run.path, "--to", "gguf", "--out", tmp_path / "gguf")
    [head] = (each for each in GGUFReader(tmp_path / "gguf" / "model.gguf").tensors if each.name == "output.weight")
    model = lm.load(club_run.path)
    ids = random_ids(50, 48, vocab_size=model.tokenizer.vocab_size)
    drawn = (model.model(ids) @ torch.tensor(head.data).T).topk(2 * Sampling().top_k).indices
    assert not torch.isin(drawn, torch.tensor(model.tokenizer.placeholder_ids)).any()
