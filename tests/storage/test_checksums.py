"""Weights that are damaged but still load, and YAML that is small but stands for too much."""

import json
import math
import shutil

import pytest
import safetensors.torch
from helpers import train

import lm
from lm.cli import main
from lm.config.expand import expand
from lm.storage.folder import RunFolder

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)


@pytest.fixture
def weights(trained_run, tmp_path):
    return shutil.copytree(trained_run.model, tmp_path / "model") / "model.safetensors"


def refusals(weights, small, capsys):
    folder = str(weights.parent)
    for words in ["generate", folder], ["export", folder, "--to", "hf", "--out", "out"], ["eval", folder, "--json"]:
        with pytest.raises(SystemExit):
            main(words)
        yield capsys.readouterr().err
    with pytest.raises(SystemExit):
        train(f"train.init_from={folder}", small[-1], "train.steps=1", "wandb.mode=disabled")
    yield capsys.readouterr().err


@pytest.mark.parametrize("damage", [lambda old: bytes([old[0] ^ 1]) + old[1:], lambda old: bytes(4096) + old[4096:]])
def test_a_flipped_bit_or_a_stretch_of_zeros_is_named(weights, small, capsys, damage):
    content = weights.read_bytes()
    weights.write_bytes(content[:-9000] + damage(content[-9000:]))
    assert all("model.safetensors is damaged" in message for message in refusals(weights, small, capsys))


@pytest.mark.parametrize("number", [math.nan, math.inf])
def test_a_folder_without_a_checksum_opens_unless_a_weight_is_not_finite(weights, small, capsys, number):
    settings = json.loads(weights.with_name("config.json").read_text(encoding="utf-8"))
    del settings["weights_sha256"]
    weights.with_name("config.json").write_text(json.dumps(settings), encoding="utf-8")
    assert lm.load(weights.parent).generate("a", max_new_tokens=1, min_new_tokens=1)
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(weights).items()}
    tensors["norm.weight"][3] = number
    weights.write_bytes(safetensors.torch.save(tensors))
    assert all("norm.weight holds a number that is not finite" in each for each in refusals(weights, small, capsys))


@pytest.mark.parametrize("text", [BOMB, "a: &a [*a]\n"], ids=["nested", "circular"])
def test_aliases_that_stand_for_too_much_are_refused_wherever_yaml_is_read(tmp_path, text):
    file = tmp_path / "config.yaml"
    file.write_text(text + "seed: 0\n", encoding="utf-8")
    for read in lambda: expand([f"experiment={file}"]), lambda: expand([], file), RunFolder(tmp_path).config:
        with pytest.raises(lm.UserError, match=r"config\.yaml.*aliases"):
            read()


def test_ordinary_aliases_still_work(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text(
        "ablation:\n  arms:\n    a: &a {model.ple: true}\n    b: {<<: *a, model.d_ple: 8}\n", encoding="utf-8"
    )
    assert [spec.config.model.ple for spec in expand([f"experiment={file}"]).specs] == [True, True]
