"""model.members, model.memory, and the sampled loss."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import job_of, random_ids, small_model, train, weights_of

import lm
from lm.inference.scoring import losses_by_token, windows
from lm.model.init import model_with
from lm.ops import IGNORE
from lm.ops.loss import chunked_loss, sample_columns


@torch.no_grad()
def test_members_predict_by_the_mean_of_their_logits():
    model, ids = small_model(members=3), random_ids(2, 12)
    first = {name: weight for name, weight in model.state_dict().items() if not name.startswith("others.")}
    members = [model_with(first, model.others[0].config, 50).eval(), *model.others]
    torch.testing.assert_close(model.predict(ids).logits(), sum(one.logits(one(ids)) for one in members) / 3)


def test_each_member_trains_as_it_would_alone_with_its_ideas_and_costs_as_much(small):
    words = *small, "ideas.bigram_rows=true", "optim.clip=0", "train.eval_every=8", "optim=adamw"
    alone, pair = train(*words), train(*words, "model.members=2")
    weights = weights_of(pair)
    for name, weight in weights_of(alone).items():
        torch.testing.assert_close(weights[name], weight, atol=1e-3, rtol=0)
        assert not torch.equal(weights[f"others.0.{name}"], weight)
    assert pair.result().flops == 2 * alone.result().flops
    assert pair.result().parameters == 2 * alone.result().parameters
    assert lm.load(pair.path).generate("the", max_new_tokens=3, min_new_tokens=3, seed=0)


@torch.no_grad()
def test_with_a_memory_attention_slides_over_the_last_context_of_tokens():
    model, ids = small_model(n_layers=1, memory=40), random_ids(1, 41)
    plain = small_model(n_layers=1)
    slid = torch.stack([plain.logits(plain(ids[:, max(0, end - 12) : end]))[0, -1] for end in range(1, 41)])
    torch.testing.assert_close(model.logits(model(ids[:, :40]))[0], slid, atol=1e-4, rtol=0)
    nats = losses_by_token(model, ids[0].numpy(), windows(41, 40))
    np.testing.assert_allclose(nats[1:], F.cross_entropy(slid, ids[0, 1:], reduction="none"), atol=1e-4)


def test_the_sampled_tokens_hold_every_target_and_stand_for_the_whole_vocabulary():
    torch.manual_seed(0)
    targets = torch.tensor([3, 3, IGNORE, 40, 7])
    mass = torch.rand(50)
    estimates = []
    for _ in range(2000):
        columns, log_weights, places = sample_columns(targets, 50, 10)
        assert columns[places].where(places != IGNORE, IGNORE).tolist() == targets.tolist()
        estimates.append((mass[columns] * log_weights.exp()).sum())
    assert np.mean(estimates) == pytest.approx(float(mass.sum()), rel=0.02)


def test_the_sampled_loss_has_the_gradient_of_its_formula():
    hidden, head = torch.randn(8, 6, requires_grad=True), torch.randn(50, 6, requires_grad=True)
    targets = random_ids(8)
    torch.manual_seed(0)
    ours = chunked_loss(hidden, head, targets, z_loss=0, chunk_tokens=4, sampled_tokens=20).total
    torch.manual_seed(0)
    columns, log_weights, places = sample_columns(targets, 50, 20)
    plain = F.cross_entropy(hidden @ head[columns].T + log_weights, places)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (hidden, head))) for loss in (ours, plain)))


def test_a_sampled_loss_costs_less_and_is_refused_where_an_idea_needs_all_the_logits(small):
    whole, sampled = job_of(*small), job_of(*small, "loss.sampled_tokens=64")
    assert whole.flops_per_token - sampled.flops_per_token == 6 * 32 * (340 - 64)
    with pytest.raises(lm.UserError, match=r"Set loss\.sampled_tokens=null"):
        job_of(*small, "loss.sampled_tokens=64", "ideas.softcap=true")
