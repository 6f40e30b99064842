import functools
import random

import pytest
import torch

from lm.data.config import TokenizerConfig
from lm.data.reading.passages import Passage
from lm.data.tokenizers.own import train_tokenizer
from lm.model.config import ModelConfig
from lm.model.init import fresh_model
from lm.storage.model_folder import save_model

LINES = [
    "The state of our union is strong, and the people of this nation are stronger still.",
    "We shall meet again on the other side of the river, when the harvest is in.",
    "今日はとても良い天気ですね。明日は雨が降るそうです。",
    "def area(width, height):\n    if width < 0:\n        return 0\n    return width * height\n",
    "for name in names:\n\tprint(name)  # see <url> for 10 more\n",
]


@pytest.fixture(scope="session")
def corpus():
    words = " ".join(LINES).split(" ")
    return [*LINES, *(" ".join(random.Random(seed).choices(words, k=12)) for seed in range(60))]


@pytest.fixture(scope="session")
def make_tokenizer(corpus):
    @functools.cache
    def make(kind="bpe", roles=()):
        passages = [Passage(line, roles[i % len(roles)] if roles else None) for i, line in enumerate(corpus)]
        return train_tokenizer(passages, 1, TokenizerConfig(kind, 480, ["<url>", "my symbol"]))

    return make


@pytest.fixture
def make_model(tmp_path, make_tokenizer):
    """A model folder with every weight perturbed: fresh ones hide a wrong permutation or activation."""

    def make(tokenizer=None, provenance=None, **settings):
        tokenizer = tokenizer or make_tokenizer()
        config = ModelConfig(**{"n_layers": 2, "d_model": 32, "n_heads": 2, "context": 64, "d_ple": 4} | settings)
        model = fresh_model(config, tokenizer.vocab_size, tokenizer.eod_id, seed=0)
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            weight.data += 0.25 * torch.randn(weight.shape, generator=generator)
        save_model(tmp_path / "source", model, tokenizer, provenance or {})
        return tmp_path / "source"

    return make


@pytest.fixture(scope="session")
def texts():
    return [
        "",
        "The people of the river shall meet again.",
        "明日は良い天気ですね。鬱蒼とした森。",
        "def f(x):\n    if x:\n        return {'a': x ** 2}\t# done\r\n",
        "  leading, inner   and trailing  ",
        "\n\nnew\nlines\n",
        "emoji 😀👩‍👩‍👧 and cafe\u0301 café",
        "see <url>, my symbol and<url><url>",
        *("a" + " " * count + "b" for count in range(1, 40)),
    ]
