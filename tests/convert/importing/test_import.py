import io
import json
import os
import socket
from pathlib import Path

import pytest
import safetensors.torch
import torch
from sentencepiece import SentencePieceTrainer
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

import lm
from lm.convert.exporting.targets import export
from lm.convert.importing.hub import is_hub_name
from lm.convert.importing.models import import_model

REFERENCE = Path(__file__).parents[2] / "reference"


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail("reached for the network"))


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory, corpus):
    """48 pieces, as the reference models have."""
    model, path = io.BytesIO(), tmp_path_factory.mktemp("tokenizer") / "sp.model"
    SentencePieceTrainer.train(
        sentence_iterator=iter(corpus[:2]), model_writer=model, model_type="bpe", vocab_size=48, minloglevel=2
    )
    path.write_bytes(model.getvalue())
    return path


def reference(name):
    with safetensors.safe_open(REFERENCE / f"{name}.safetensors", "pt") as file:
        config = json.loads(file.metadata()["config"])
    tensors = safetensors.torch.load_file(REFERENCE / f"{name}.safetensors")
    weights = {key.removeprefix("weight/"): value for key, value in tensors.items() if key.startswith("weight/")}
    return weights, config, tensors


def imported(source, tokenizer_file=None):
    import_model(str(source), tokenizer_file, source.with_name("imported"))
    return lm.load(source.with_name("imported"))


def saved(checkpoint, folder):
    torch.save(checkpoint, folder / "best.pt")
    return folder / "best.pt"


@pytest.mark.parametrize("name", ["micro", "micro_ple_qk_norm", "gpt", "gpt_no_bias"])
@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
def test_checkpoints_give_their_logits(tmp_path, tokenizer_file, name, prefix):
    weights, config, expected = reference(name)
    key = "model_state_dict" if name.startswith("gpt") else "model"
    checkpoint = {key: {prefix + name: weight for name, weight in weights.items()}, "config": config, "step": 7}
    model = imported(saved(checkpoint, tmp_path), tokenizer_file)
    difference = (model.logits(expected["ids"]) - expected["logits"]).abs().max()
    print(f"largest difference in logits: {difference:.1e}")
    assert difference < 1e-4


def test_an_older_micro_checkpoint_in_bf16(tmp_path, tokenizer_file):
    weights, config, _ = reference("micro")
    older = {key: value for key, value in config.items() if key not in ("ple", "d_ple", "qk_norm")}
    rounded = {name: weight.bfloat16() for name, weight in weights.items()}
    model = imported(saved({"model": rounded, "config": older}, tmp_path), tokenizer_file).model
    torch.testing.assert_close(model.head.weight, rounded["embed.weight"].float(), rtol=0, atol=0)


def test_a_published_folder(tmp_path, tokenizer_file):
    weights, config, expected = reference("micro_ple_qk_norm")
    del weights["head.weight"]
    (folder := tmp_path / "published").mkdir()
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "micro", "val_loss": 3.1}))
    logits = imported(folder, tokenizer_file).logits(expected["ids"])
    torch.testing.assert_close(logits, expected["logits"], rtol=0, atol=1e-4)


def test_a_checkpoints_code_is_not_run(tmp_path, tokenizer_file):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(lm.UserError, match="could run code"):
        imported(saved({"config": MakesAFolder()}, tmp_path), tokenizer_file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("weight_changes", "config_changes", "message"),
    [
        ({}, {"n_layers": 3}, "Missing key.*blocks.2"),
        ({}, {"n_heads": "2"}, "config in .*best.pt is damaged"),
        ({}, {"d_model": 16.0}, "config in .*best.pt is damaged"),
        ({}, {"vocab_size": 50}, "50 tokens, and the tokenizer has 48"),
        ({"extra.weight": torch.ones(1)}, {}, "Unexpected key.*extra.weight"),
        ({"head.weight": torch.ones(48, 16)}, {}, "head .* is not its embedding"),
        ({"norm.weight": torch.full([16], torch.nan)}, {}, "NaN"),
        ({"norm.weight": "text"}, {}, "not a checkpoint of the original"),
    ],
)
def test_a_checkpoint_that_does_not_add_up(tmp_path, tokenizer_file, weight_changes, config_changes, message):
    weights, config, _ = reference("micro")
    path = saved({"model": weights | weight_changes, "config": config | config_changes}, tmp_path)
    with pytest.raises(lm.UserError, match=message):
        imported(path, tokenizer_file)
    assert list(tmp_path.iterdir()) == [path]


def test_wrong_files(tmp_path, tokenizer_file, make_model):
    weights, config, _ = reference("micro")
    path = saved({"model": weights, "config": config}, tmp_path)
    with pytest.raises(lm.UserError, match="Add --tokenizer"):
        imported(path)
    with pytest.raises(lm.UserError, match="needs no import"):
        imported(make_model())
    for content in path.read_bytes()[:5000], b"", b"some text", tokenizer_file.read_bytes():
        path.write_bytes(content)
        with pytest.raises(lm.UserError, match=r"best\.pt is damaged"):
            imported(path, tokenizer_file)


@pytest.mark.parametrize("source", ["gtp2", "./owner/name", "models/gtp2", "modles/best.pt", "a/b/c", "~/no such"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    with pytest.raises(lm.UserError, match="does not exist"):
        import_model(source, None, tmp_path / "out")
    assert is_hub_name("openai-community/gpt2")


@pytest.fixture
def make_gpt2(tmp_path, corpus):
    def make(**settings):
        (folder := tmp_path / "gpt2").mkdir()
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(corpus, vocab_size=350, special_tokens=["<|endoftext|>"], show_progress=False)
        trained.save_model(str(folder))
        shape = {"vocab_size": 350, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0, **settings)).eval()
        for weight in model.parameters():
            weight.data += 0.25 * torch.randn_like(weight)
        model.save_pretrained(folder)
        return folder, model

    return make


def test_gpt2_in_and_out_again(make_gpt2, tmp_path, texts):
    folder, theirs = make_gpt2()
    ours = imported(folder)
    ids = torch.arange(128).view(2, 64)
    assert ours.model.config.arch == "gpt2"
    torch.testing.assert_close(ours.logits(ids), theirs(ids).logits, rtol=0, atol=1e-4)
    assert [*map(ours.tokenizer.encode, texts)] == GPT2Tokenizer.from_pretrained(folder)(texts).input_ids

    export(tmp_path / "imported", "hf", tmp_path / "hf")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(again(ids).logits, theirs(ids).logits, rtol=0, atol=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "hf")
    for text in *texts, "a<|endoftext|>\u2581":
        assert tokenizer.encode(text) == [ours.tokenizer.eod_id, *ours.tokenizer.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize(
    "settings",
    [{"activation_function": "relu"}, {"scale_attn_by_inverse_layer_idx": True}, {"tie_word_embeddings": False}],
)
def test_a_gpt2_that_lms_blocks_would_compute_differently_is_left_to_transformers(make_gpt2, settings):
    folder, theirs = make_gpt2(**settings)
    ours = imported(folder)
    ids = torch.arange(64)[None]
    assert ours.model.config.arch == "transformers"
    torch.testing.assert_close(ours.logits(ids), theirs(ids).logits)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:999], "does not hold a model"),
        ("config.json", lambda content: content[:99], r"config\.json is damaged"),
        ("config.json", lambda content: content.replace(b'"n_layer": 2', b'"n_layer": 3'), "do not fit"),
        ("config.json", lambda content: content.replace(b'"n_layer": 2', b'"n_layer": 1'), "do not fit"),
        ("config.json", lambda content: content.replace(b'"gpt2"', b'"t5"'), "model_type=t5"),
        ("vocab.json", lambda content: content[:99], "does not hold a tokenizer"),
    ],
)
def test_a_damaged_gpt2_folder(make_gpt2, file, damage, message):
    folder, _ = make_gpt2()
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(lm.UserError, match=message):
        imported(folder)
