"""A model as lm-evaluation-harness calls it. It tokenizes and cuts as the harness's own transformers back end does."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from lm.console import progress
from lm.data.reading.passages import Passage
from lm.data.summary import lost_share, require_lossless
from lm.errors import UserError
from lm.inference.chat_roles import ChatRoles, plain_start
from lm.inference.language_model import LanguageModel
from lm.inference.scoring import alike_batches, exactly

MAX_NEW_TOKENS = 256  # the harness's default
SAMPLING_KEYS = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "min_new_tokens"}

Completion = tuple[list[int], list[int]]  # a prompt and its continuation


class HarnessModel(LM):
    """With `roles`, a prompt is a chat between those two, and the model's part is the answer."""

    def __init__(self, loaded: LanguageModel, roles: ChatRoles | None) -> None:
        super().__init__()
        self.loaded = loaded
        self.model = loaded.model
        self.vocabulary = loaded.tokenizer
        self.roles = roles
        self.plain_start = plain_start(loaded.tokenizer, loaded.roles)
        self.context = self.model.max_length
        self.prompt_lengths: list[int] = []
        self._chats: dict[str, list[tuple[str, str]]] = {}

    @property
    def tokenizer_name(self) -> str:
        return self.vocabulary.fingerprint

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The harness wants text, but text cannot hold a control token. So it gets a key to the chat."""
        chat = [(message["role"], message["content"]) for message in chat_history]
        if add_generation_prompt:
            chat.append(("assistant", ""))
        key = repr(chat)
        self._chats[key] = chat
        return key

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        self._require_lossless(request.args[1] for request in requests)
        return self._score([self._pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        self._require_lossless(request.args[0] for request in requests)
        texts = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._score([pair for pairs in texts for pair in pairs]))
        return [sum(next(scores)[0] for _ in pairs) for pairs in texts]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts: list[str] = []
        with progress("Answering", len(requests)) as update, exactly(self.model):
            for prompt, settings in (request.args for request in requests):
                start, text = self._opening(prompt)
                ids = start + self._encode(text)
                self.prompt_lengths.append(len(ids))
                options = _options(settings) | {"seed": len(texts)}
                texts.append("".join(self.loaded.continuation([ids], options, as_given=True).texts()))
                update(len(texts))
        return texts

    def _require_lossless(self, texts: Iterable[str]) -> None:
        lost = lost_share(self.vocabulary, map(Passage, texts))
        require_lossless(lost, "The model's tokenizer", "Choose a task that is like the model's training text.")

    def _opening(self, prompt: str) -> tuple[list[int], str]:
        """Split a prompt into the tokens that open the model's turn, and the text that the model continues."""
        if not self.roles:
            return self.plain_start, prompt
        *messages, (_, answer) = self._chats.get(prompt, [("user", prompt), ("assistant", "")])
        speakers = {"user": self.roles.asks, "assistant": self.roles.answers}
        turns = [(speakers.get(role, role), text) for role, text in messages]
        if turns[0][0] == "system" and not self.vocabulary.knows("system"):
            (_, description), (asker, question), *later = turns
            turns = [(asker, description + question), *later]
        return self.vocabulary.chat_prompt(turns, self.roles.answers), answer

    def _encode(self, text: str) -> list[int]:
        if not (self.roles and text):
            return self.vocabulary.encode(text)
        return self.vocabulary.encode_stretches([self.vocabulary.as_written(text, self.roles.answers)])[0]

    def _pair(self, prompt: str, answer: str) -> Completion:
        start, text = self._opening(prompt)
        given = self._encode(text.rstrip())  # a token holds the space before it
        continuation = self._encode(text + answer)[len(given) :]
        if not 0 < len(continuation) <= self.context:
            raise UserError(
                f"The answer {answer[:60]!r} comes to {len(continuation)} tokens, and this model can score 1 to "
                f"{self.context}. Choose another task, or a model with a longer context."
            )
        ids = start + given or [self.vocabulary.eod_id]
        self.prompt_lengths.append(len(ids) + len(continuation) - 1)
        return ids, continuation

    def _windows(self, text: str) -> list[Completion]:
        """Each token of the text is scored once. Those that start every prompt are only read."""
        start = self.plain_start or [self.vocabulary.eod_id]
        ids = start + self.vocabulary.encode(text)
        edges = [len(start), *range(self.context + 1, len(ids), self.context), len(ids)]
        return [(ids[max(0, end - self.context - 1) : at], ids[at:end]) for at, end in pairwise(edges) if at < end]

    def _score(self, pairs: Sequence[Completion]) -> list[tuple[float, bool]]:
        """Return each continuation's log-likelihood, and whether greedy decoding would write it."""
        rows = [(prompt + continuation)[-self.context - 1 :] for prompt, continuation in pairs]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        scores = {}
        with progress("Scoring", len(rows)) as update, exactly(self.model):
            for batch in alike_batches(order, lambda index: (len(rows[index]),)):
                ids = torch.tensor([rows[index] for index in batch], device=self.model.device)
                _, head_inputs, head = self.model.predict(ids[:, :-1])
                for index, head_input, row in zip(batch, head_inputs, ids, strict=True):
                    wanted = row[-len(pairs[index][1]) :]
                    odds = head(head_input[-len(wanted) :]).float().log_softmax(-1)
                    scores[index] = float(odds.gather(1, wanted[:, None]).sum()), odds.argmax(-1).equal(wanted)
                update(len(scores))
        return [scores[index] for index in range(len(rows))]


def _options(settings: dict[str, Any]) -> dict[str, Any]:
    """Translate a task's generation_kwargs. What they leave out is as in transformers."""
    given: dict[str, Any] = dict(normalize_gen_kwargs(settings, MAX_NEW_TOKENS))
    options = {"stop": given.pop("until"), "max_new_tokens": given.pop("max_gen_toks"), "temperature": 1, "top_k": None}
    if not given.pop("do_sample"):
        given["temperature"] = 0
    if given.get("num_beams") == 1:
        del given["num_beams"]
    if unknown := given.keys() - SAMPLING_KEYS:
        raise UserError(f"The task sets generation_kwargs.{min(unknown)}, which lm does not support. Remove it.")
    return options | given
