import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM, GenerationConfig

import lm
from lm.convert.architectures import OWN_FIELDS
from lm.convert.exporting.targets import export
from lm.model.config import ModelConfig

REMOTE, GEMMA = "LmForCausalLM", "Gemma4ForCausalLM"
UNUSUAL = {"n_heads": 4, "n_kv_heads": 2, "head_dim": 12, "rope_base": 50.0, "norm_eps": 0.01, "tied_head": False}
CASES = [
    ({}, "LlamaForCausalLM"),
    ({"bias": True, "d_ff": 40}, "LlamaForCausalLM"),
    ({"qk_norm": True}, "Qwen3ForCausalLM"),
    (UNUSUAL, "LlamaForCausalLM"),
    (UNUSUAL | {"qk_norm": True}, "Qwen3ForCausalLM"),
    (UNUSUAL | {"ple": True}, REMOTE),
    ({"arch": "gpt2", "norm_eps": 0.01, "tied_head": False}, "GPT2LMHeadModel"),
    ({"arch": "gpt2", "n_kv_heads": 1}, REMOTE),
    ({"arch": "gpt2"}, "GPT2LMHeadModel"),
    ({"arch": "gpt2", "bias": False, "d_ff": 40}, "GPT2LMHeadModel"),
    ({"arch": "gpt2", "activation": "gelu_tanh"}, "GPT2LMHeadModel"),
    ({"arch": "gemma", "n_layers": 1}, GEMMA),
    (UNUSUAL | {"arch": "gemma", "ple": True}, GEMMA),
    ({"arch": "gemma", "ple": True, "ple_source": "table"}, GEMMA),
    ({"arch": "gemma", "ple": True, "ple_source": "projection"}, GEMMA),
    ({"arch": "gemma", "ple": True, "bias": True}, REMOTE),
    ({"arch": "gemma", "activation": "swiglu"}, REMOTE),
    ({"arch": "gpt2", "activation": "geglu"}, REMOTE),
    ({"ple": True}, REMOTE),
    ({"ple": True, "ple_source": "table"}, REMOTE),
    ({"ple": True, "ple_source": "projection", "qk_norm": True}, REMOTE),
    ({"qk_norm": True, "bias": True}, REMOTE),
    ({"activation": "gelu"}, REMOTE),
    ({"doc_mask": True}, REMOTE),
    ({"arch": "gpt2", "ple": True}, REMOTE),
    ({"arch": "gpt2", "qk_norm": True}, REMOTE),
    ({"arch": "gpt2", "activation": "swiglu"}, REMOTE),
    ({"arch": "gpt2", "doc_mask": True}, REMOTE),
]


@pytest.fixture
def both(make_model, tmp_path):
    """Our model, and its export as transformers loads it."""

    def make(trust=True, **settings):
        source = make_model(**settings)
        export(source, "hf", tmp_path / "hf")
        return lm.load(source), AutoModelForCausalLM.from_pretrained(tmp_path / "hf", trust_remote_code=trust)

    return make


def two_documents(ours):
    ids = torch.randint(3, ours.tokenizer.vocab_size, (2, 64), generator=torch.Generator().manual_seed(0))
    ids[0, 20] = ours.tokenizer.eod_id
    return ids


@pytest.mark.parametrize(("settings", "architecture"), CASES, ids=str)
def test_logits_match(both, settings, architecture):
    ours, theirs = both(trust=architecture == REMOTE, **settings)
    ids = two_documents(ours)
    difference = (theirs(ids).logits - ours.logits(ids)).abs().max()
    print(f"largest difference in logits: {difference:.1e}")
    assert type(theirs).__name__ == architecture
    assert difference < 1e-4


@pytest.mark.parametrize(
    "settings",
    [{}, {"ple": True, "doc_mask": True}, {"arch": "gpt2", "ple": True}, {"arch": "gemma", "ple": True}],
    ids=str,
)
def test_padded_batches_generate_as_we_do(both, settings):
    ours, theirs = both(**settings)
    end = ours.tokenizer.eod_id
    prompts = [[end, 300, 301, end, 302, 303], [end, 310]]
    inputs = {
        "input_ids": torch.tensor([[end] * (6 - len(row)) + row for row in prompts]),
        "attention_mask": torch.tensor([[0] * (6 - len(row)) + [1] * len(row) for row in prompts]),
    }
    greedy = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": None}
    expected = ours.generate(prompts, temperature=0, max_new_tokens=12, stop_tokens=[])
    assert theirs.generate(**inputs, **greedy)[:, 6:].tolist() == expected
    cached, uncached = (theirs.generate(**inputs, **greedy, num_beams=3, use_cache=use) for use in (True, False))
    assert torch.equal(cached, uncached)


def test_own_code_reads_each_token_once(both):
    _, theirs = both(ple=True)
    lengths = []
    theirs.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].size(1)))
    theirs.generate(torch.tensor([[2, 300, 301]]), max_new_tokens=4, min_new_tokens=4)
    assert lengths == [3, 1, 1, 1]


def test_own_code_goes_on_from_its_cache_and_refuses_one_under_another_name(both):
    ours, theirs = both(ple=True)
    ids = two_documents(ours)
    cache = theirs(ids[:, :60], use_cache=True).cache
    with pytest.raises(TypeError, match="as cache="):
        theirs(ids[:, 60:], past_key_values=cache)
    torch.testing.assert_close(theirs(ids[:, 60:], cache=cache).logits, ours.logits(ids)[:, 60:], atol=1e-4, rtol=0)


def test_own_code_trains_on_labels(both):
    ours, theirs = both(ple=True)
    ids = two_documents(ours)
    labels = ids.masked_fill(torch.arange(64) < 5, -100)
    loss = theirs(ids, labels=labels).loss
    loss.backward()
    expected = F.cross_entropy(ours.logits(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    assert all(weight.grad.any() for weight in theirs.parameters())


@pytest.mark.integration
def test_the_cards_example_runs_without_lm(make_model, make_tokenizer, tmp_path):
    export(make_model(make_tokenizer(roles=("user", "assistant")), ple=True), "hf", tmp_path / "hf")
    card = MarkdownIt().parse((tmp_path / "hf" / "README.md").read_text(encoding="utf-8"))
    example = next(token.content for token in card if token.type == "fence")
    script = "import sys; sys.modules['lm'] = None\n" + example
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "hf", env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.startswith(b"Hello")


def test_the_card_keeps_provenance_as_text(make_model, tmp_path):
    provenance = {"run": "```\n# <script>x</script> [link](y) {z} 日本語", "val_bpb": 1.5}
    export(make_model(provenance=provenance), "hf", tmp_path / "hf")
    card = MarkdownIt().parse((tmp_path / "hf" / "README.md").read_text(encoding="utf-8"))
    assert json.loads(next(token.content for token in card if token.type == "code_block")) == provenance


def test_generation_settings_are_our_defaults(make_model, make_tokenizer, tmp_path):
    tokenizer = make_tokenizer(roles=("user", "assistant"))
    export(make_model(tokenizer, context=512), "hf", tmp_path / "hf")
    settings = GenerationConfig.from_pretrained(tmp_path / "hf")
    assert (settings.do_sample, settings.temperature, settings.top_k, settings.max_new_tokens) == (True, 0.9, 40, 200)
    assert settings.eos_token_id == [tokenizer.eod_id, tokenizer.end_of_turn_id]


def test_every_setting_of_the_model_is_exported_or_gets_lms_own_code():
    """Add a new field to OWN_FIELDS, or teach the architectures to export it. Otherwise it would be left out."""
    shape = {"arch", "n_layers", "d_model", "n_heads", "n_kv_heads", "head_dim", "d_ff", "context", "published"}
    parts = {"activation", "bias", "qk_norm", "ple", "d_ple", "ple_source", "rope_base", "norm_eps", "tied_head"}
    for_training = {"dropout", "attn_dropout", "pretrained_context"}
    assert vars(ModelConfig()).keys() - shape - parts - for_training == set(OWN_FIELDS)
