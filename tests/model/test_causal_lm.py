"""A model of transformers behind the protocol, in lm's own scoring and generation."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import random_ids

from lm.ideas.library.recent import Recent
from lm.inference.generation import Sampling, generate_ids
from lm.inference.scoring import losses_by_token, windows
from lm.model.causal_lm import Ensemble, Prediction
from lm.model.mixer import Mixer, Mixture

GREEDY = Sampling(max_new_tokens=10, temperature=0)
PROMPTS = [[3, 4, 5, 6, 7, 3, 4], [9]]


@dataclass
class Published:
    inner: transformers.PreTrainedModel
    caches: dict = field(default_factory=dict)
    vocab_size = 50
    eod_id = 0
    context_length = max_length = 24
    cacheable = True
    device = torch.device("cpu")

    def modules(self):
        return self.inner.modules()

    def predict(self, ids, cursor=None, mask=None, positions=None):
        cache = cursor and self.caches.setdefault(cursor.cache, transformers.DynamicCache())
        body = self.inner.model(ids, attention_mask=mask, position_ids=positions, cache=cache)
        return Prediction(body.last_hidden_state, body.last_hidden_state, self.inner.lm_head)


def published(family="llama", seed=0):
    torch.manual_seed(seed)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=50, num_hidden_layers=2, initializer_range=0.5, eos_token_id=None, **shape
    )
    return Published(transformers.AutoModelForCausalLM.from_config(config).eval())


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_it_is_scored_and_generates_as_transformers_does(family):
    model, ids = published(family), random_ids(49)
    expected = [model.inner(row[None], labels=row[None]).loss.item() for row in (ids[:25], ids[24:])]
    nats = losses_by_token(model, ids.numpy(), windows(49, model.max_length))
    assert nats[1:].reshape(2, 24).mean(1) == pytest.approx(expected, abs=1e-5)

    theirs = [model.inner.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False) for prompt in PROMPTS]
    assert generate_ids(model, PROMPTS, GREEDY) == [row[0, -10:].tolist() for row in theirs]


@torch.no_grad()
def test_the_ensemble_and_the_mixer_wrap_it():
    model, other, ids = published(), published(seed=1), random_ids(1, 12)
    ensemble = Ensemble([model.predict, other.predict])
    mean = (model.inner(ids).logits + other.inner(ids).logits) / 2
    torch.testing.assert_close(ensemble(ids).logits(), mean)

    mixer = Mixer()
    mixer.add(Recent(0, 6.0), sets=3)
    mixer.gate.zero_()
    model.predict = Mixture(ensemble, mixer)
    mixed = model.predict(ids).logits()
    torch.testing.assert_close(mixed.exp().sum(2), torch.ones(1, 12))
    assert not torch.allclose(mixed, mean.log_softmax(2), atol=1e-2)
    nats = losses_by_token(model, ids[0].numpy(), windows(12, model.max_length))
    np.testing.assert_allclose(nats[1:], F.nll_loss(mixed[0, :-1], ids[0, 1:], reduction="none"), atol=1e-5)
    for prompt, new in zip(PROMPTS, generate_ids(model, PROMPTS, GREEDY), strict=True):
        assert model.predict(torch.tensor([prompt + new[:-1]])).logits(last=10)[0].argmax(1).tolist() == new
