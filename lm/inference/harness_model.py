"""A model as lm-evaluation-harness calls it. It tokenizes and cuts as the harness's own transformers back end does."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from lm.console import progress
from lm.errors import UserError
from lm.inference.generation import Generation, evaluating
from lm.inference.language_model import LanguageModel
from lm.inference.sampling import Sampling
from lm.inference.scoring import TOKENS_PER_BATCH, without_tf32
from lm.inference.text_stream import TextStream

MAX_NEW_TOKENS = 256  # the harness's default
SAMPLING_KEYS = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "min_new_tokens"}

Pair = tuple[list[int], list[int]]  # a prompt and its continuation


class HarnessModel(TemplateLM):
    def __init__(self, loaded: LanguageModel) -> None:
        super().__init__()
        self.model, self.vocabulary = loaded.model, loaded.tokenizer
        self.context = self.model.config.context
        self.prompts = self.cut_prompts = 0

    @property
    def eot_token_id(self) -> int:
        return self.vocabulary.eod_id

    @property
    def prefix_token_id(self) -> int:
        return (self.vocabulary.prompt_start or [self.eot_token_id])[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.vocabulary.prompt_start * (add_special_tokens is not False) + self.vocabulary.encode(string)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        for (_, text), prompt, continuation in requests:
            if not 0 < len(continuation) <= self.context:
                raise UserError(
                    f"The answer {text[:60]!r} comes to {len(continuation)} tokens, and this model can score 1 to "
                    f"{self.context}. Choose another task, or a model with a longer context."
                )
            self._count(len(prompt) + len(continuation) - 1)
        return self._score([(prompt, continuation) for _, prompt, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        texts = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._score([pair for pairs in texts for pair in pairs]))
        return [sum(next(scores)[0] for _ in pairs) for pairs in texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        texts: list[str] = []
        with progress("Answering", len(requests)) as update, without_tf32():
            for prompt, settings in (request.args for request in requests):
                texts.append("".join(self._answer(prompt, settings, seed=len(texts))))
                update(len(texts))
        return texts

    def _count(self, length: int) -> None:
        self.prompts += 1
        self.cut_prompts += length > self.context

    def _windows(self, text: str) -> list[Pair]:
        overlapping = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.context, 1)
        return list(map(make_disjoint_window, overlapping))

    def _score(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Each continuation's log-likelihood, and whether it is the greedy one. Rows of one length need no padding."""
        rows = [(prompt + continuation)[-self.context - 1 :] for prompt, continuation in pairs]
        order, scores = sorted(range(len(rows)), key=lambda index: len(rows[index])), {}
        with progress("Scoring", len(rows)) as update, evaluating(self.model), without_tf32():
            for length, group in groupby(order, key=lambda index: len(rows[index])):
                alike, size = list(group), max(1, TOKENS_PER_BATCH // length)
                for batch in (alike[first : first + size] for first in range(0, len(alike), size)):
                    ids = torch.tensor([rows[index] for index in batch], device=self.model.device)
                    for index, hidden, row in zip(batch, self.model(ids[:, :-1]), ids, strict=True):
                        scored = len(pairs[index][1])
                        odds, wanted = self.model.logits(hidden[-scored:]).float().log_softmax(-1), row[-scored:]
                        scores[index] = float(odds.gather(1, wanted[:, None]).sum()), odds.argmax(-1).equal(wanted)
                    update(len(scores))
        return [scores[index] for index in range(len(rows))]

    def _answer(self, prompt: str, settings: dict[str, Any], seed: int) -> Iterator[str]:
        options: dict[str, Any] = dict(normalize_gen_kwargs(settings, MAX_NEW_TOKENS))
        stream, length = TextStream([stop for stop in options.pop("until") if stop]), options.pop("max_gen_toks")
        if not options.pop("do_sample"):
            options["temperature"] = 0
        if options.get("num_beams") == 1:
            del options["num_beams"]
        if unknown := options.keys() - SAMPLING_KEYS:
            raise UserError(f"The task sets generation_kwargs.{min(unknown)}, which lm cannot do. Take it out.")
        options = {"temperature": 1, "top_k": None} | options
        ids = self.tok_encode(prompt)
        self._count(len(ids))
        sampling = Sampling(max_new_tokens=length, stop_ids=self.vocabulary.stop_ids, seed=seed, **options)
        for chosen in Generation(self.model, [ids], sampling):
            yield from (stream.push(self.vocabulary.token_bytes(token)) for token in chosen.values())
            if stream.stopped:
                return
        yield stream.finish()
