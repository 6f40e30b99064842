from dataclasses import replace

import pytest
import torch
from helpers import random_ids, small_model
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process as hf

from lm.errors import UserError
from lm.inference.generation import Generation, Sampling, TextStream, choose, filter_logits, generate_ids

GREEDY = Sampling(max_new_tokens=30, temperature=0)
SAMPLED = Sampling(max_new_tokens=30, temperature=3, seed=5)
PROMPTS = [[3, 4, 5, 6, 7], [9], list(range(1, 20)), []]


@given(
    st.builds(
        Sampling,
        temperature=st.floats(0.2, 3),
        top_k=st.integers(1, 40),
        top_p=st.floats(0.05, 1),
        min_p=st.floats(0, 0.9),
        repetition_penalty=st.floats(0.5, 2),
        min_new_tokens=st.integers(0, 4),
        banned_ids=st.lists(st.integers(0, 29), min_size=1, max_size=5),
        stop_ids=st.just([7]),
    ),
    st.integers(0, 1000),
)
def test_controls_agree_with_transformers(sampling, seed):
    logits, seen = 2 * torch.randn(30, generator=torch.Generator().manual_seed(seed)), [1, 2, 2, 9, 20]
    processors = hf.LogitsProcessorList(
        [
            hf.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            hf.TemperatureLogitsWarper(sampling.temperature),
            hf.SuppressTokensLogitsProcessor(sampling.banned_ids),
            hf.MinNewTokensLengthLogitsProcessor(3, sampling.min_new_tokens, 7),
            hf.TopKLogitsWarper(sampling.top_k),
            hf.TopPLogitsWarper(sampling.top_p),
            hf.MinPLogitsWarper(sampling.min_p),
        ]
    )
    expected = processors(torch.tensor([seen]), logits.double()[None])[0]
    torch.testing.assert_close(filter_logits(logits, seen, 2, sampling), expected - expected.max())


def test_openais_penalties_follow_its_formula_and_leave_the_prompt_out():
    sampling = Sampling(temperature=0, frequency_penalty=0.5, presence_penalty=0.25)
    prompt, written = [0, 1], [1, 2, 2, 2]
    assert filter_logits(torch.zeros(4), prompt + written, 4, sampling).tolist() == [0, -0.75, -1.75, 0]
    assert not filter_logits(torch.zeros(4), prompt, 0, sampling).any()


def test_the_phrase_penalty_is_for_what_followed_the_last_two_new_tokens():
    prompt, written = [1, 2, 0], [1, 2, 3, 2, 4, 1, 2]
    penalised = filter_logits(torch.zeros(5), prompt + written, 7, Sampling(temperature=0, phrase_penalty=0.5))
    assert penalised.tolist() == [0, 0, 0, -0.5, 0]


def test_draws_follow_the_probabilities():
    probabilities, generator = torch.tensor([0, 0.5, 0, 0.2, 0.3, 0]).double(), torch.Generator().manual_seed(0)
    draws = torch.tensor([choose(probabilities.log(), Sampling(), generator) for _ in range(4000)])
    shares = draws.bincount(minlength=6) / 4000
    torch.testing.assert_close(shares.double(), probabilities, atol=0.025, rtol=0)
    assert not shares[probabilities == 0].any()


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
@pytest.mark.parametrize("prompt", PROMPTS[:3])
def test_generation_goes_on_past_the_context_by_the_window_rule(arch, prompt):
    model, window, expected = small_model(arch=arch, ple=True), prompt[-12:], []
    generator = torch.Generator().manual_seed(SAMPLED.seed)
    for _ in range(30):
        window = window[-6:] if len(window) > 12 else window
        logits = model.logits(model(torch.tensor([window])))[0, -1].detach()
        expected.append(choose(filter_logits(logits, [], 0, SAMPLED), SAMPLED, generator))
        window = [*window, expected[-1]]
    assert generate_ids(model, [prompt], SAMPLED) == [expected]


@pytest.mark.parametrize("settings", [{}, {"arch": "gpt2"}, {"doc_mask": True}, {"context": 1}])
def test_rows_of_a_batch_come_out_as_they_would_alone_and_stop_one_by_one(settings):
    model, sampling = small_model(**settings), replace(SAMPLED, stop_ids=[11, 12, 13])
    alone = [generate_ids(model, [p], replace(sampling, seed=5 + row))[0] for row, p in enumerate(PROMPTS)]
    assert generate_ids(model, PROMPTS, sampling) == alone
    assert len(set(map(len, alone))) > 1
    assert not {11, 12, 13} & {token for row in alone for token in row}


def test_the_stop_token_is_held_back():
    model = small_model()
    [[first, *_]] = generate_ids(model, [[3]], GREEDY)
    assert generate_ids(model, [[3]], replace(GREEDY, stop_ids=[first])) == [[]]
    assert len(generate_ids(model, [[3]], replace(GREEDY, stop_ids=[first], min_new_tokens=5))[0]) >= 5


@pytest.mark.parametrize("temperature", [5e-324, 1e-320, 1, 1.7e308])
@pytest.mark.parametrize("penalty", [5e-324, 1, 1.7e308])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_controls_still_draw_an_allowed_token(temperature, penalty, sign):
    sampling = Sampling(temperature=temperature, repetition_penalty=penalty, top_p=0.9, min_p=1e-320, banned_ids=[0])
    allowed = filter_logits(sign * torch.tensor([9.0, 2, 3, 4]), [0, 1, 2, 3], 0, sampling)
    assert choose(allowed, sampling, torch.Generator().manual_seed(0)) in (1, 2, 3)


@pytest.mark.parametrize("temperature", [1e-60, 1e-320])
def test_temperature_zero_is_the_limit_of_small_ones(temperature):
    model = small_model()
    assert generate_ids(model, PROMPTS, GREEDY) == generate_ids(
        model, PROMPTS, replace(GREEDY, temperature=temperature)
    )


def test_an_empty_prompt_starts_a_document():
    model = small_model()
    assert generate_ids(model, [[]], SAMPLED) == generate_ids(model, [[model.eod_id]], SAMPLED)


def test_banning_every_token_is_refused_and_all_but_one_works():
    with pytest.raises(UserError, match="Every token is banned"):
        generate_ids(small_model(), [[1]], Sampling(banned_ids=range(50)))
    assert generate_ids(small_model(), [[1]], Sampling(3, banned_ids=range(49))) == [[49] * 3]


@pytest.mark.parametrize("training", [True, False])
def test_generation_leaves_the_model_and_the_random_state_as_they_were(training):
    model = small_model(dropout=0.5).train(training)
    attributes, state = [dict(vars(module)) for module in model.modules()], torch.get_rng_state()
    unfinished = iter(Generation(model, PROMPTS, SAMPLED))
    next(unfinished)
    assert generate_ids(model, PROMPTS, SAMPLED) == generate_ids(small_model(), PROMPTS, SAMPLED)
    assert attributes == [vars(module) for module in model.modules()]
    assert torch.is_grad_enabled()
    assert torch.equal(state, torch.get_rng_state())


def test_a_seed_repeats_and_no_seed_varies():
    model, prompts, unseeded = small_model(), random_ids(1, 3).tolist(), replace(SAMPLED, seed=None)
    assert generate_ids(model, prompts, SAMPLED) == generate_ids(model, prompts, SAMPLED)
    assert generate_ids(model, prompts, unseeded) != generate_ids(model, prompts, unseeded)


@given(st.text("ab猫🌸"), st.lists(st.text("ab猫", min_size=1, max_size=3), max_size=1), st.integers(1, 5))
def test_streamed_text_is_whole_and_ends_before_a_stop_string(text, stops, piece_size):
    stream, data, shown = TextStream(stops), text.encode(), ""
    for start in range(0, len(data), piece_size):
        shown += stream.push(data[start : start + piece_size])
        if stream.stopped:
            break
    assert shown + stream.held == (text.split(stops[0])[0] if stops else text)


def test_the_cache_grows_with_the_text_and_changes_no_token(monkeypatch):
    model = small_model(context=1_000_000)
    sampling = Sampling(max_new_tokens=40, temperature=0)
    prompts = [[5, 6, 7], [8]]
    expected = generate_ids(model, prompts, sampling)
    monkeypatch.setattr("lm.inference.generation.SMALLEST_CACHE", 8)
    monkeypatch.setattr("lm.inference.generation.ROOM", 2)
    generation = Generation(model, prompts, sampling)
    assert sorted({generation.cache.capacity for _ in generation}) == [8, 16, 32, 64]
    assert [row[-40:] for row in generation.tokens] == expected
