import math

import numpy as np
import pytest
from helpers import train

from lm.data.masks import BLOCKS, blocks_of

EOD = 0


def test_documents_stay_whole_where_there_are_enough():
    lengths = np.random.default_rng(0).integers(90, 110, 12)
    tokens = np.concatenate([[EOD, *[1] * length] for length in lengths])
    blocks = blocks_of(tokens, tokens * 3, EOD)
    assert [size for size in np.bincount(blocks) if size] == (lengths + 1).tolist()


def test_one_long_document_is_cut_evenly_and_alike_for_any_tokenizer():
    sizes = {"fine": np.full(4000, 1), "coarse": np.full(1000, 4)}
    by_block = [np.bincount(blocks_of(np.ones(len(own)), own, EOD), own).tolist() for own in sizes.values()]
    assert by_block == [[4000 / BLOCKS] * BLOCKS] * 2


@pytest.mark.parametrize("words", [[], ["tokenizer.symbols=[<url>]", "loss.ignore_symbols=[<url>]"]])
def test_a_runs_blocks_add_up_to_its_score(small, words):
    result = train(*small, *words).result()
    assert math.fsum(result.val_blocks.shares_of_score("final")) == pytest.approx(result.scores().final)
    assert math.fsum(result.val_blocks.shares_of_score("best")) == pytest.approx(result.scores().best)
