"""Tables that are trained row by row."""

import numpy as np
import pytest
import torch
from helpers import job_of, same_weights, small_model, train, weights_of

from lm.errors import Stopped, UserError
from lm.training.job import load_corpus
from lm.training.module import TrainingModule
from lm.training.optimizers import RowAdagrad
from lm.training.starting_model import starting_model


@pytest.mark.parametrize("sparse", [False, True])
def test_the_update_is_its_formula(sparse):
    torch.manual_seed(0)
    table = torch.nn.Embedding(9, 4, sparse=sparse)
    optimizer = RowAdagrad([{"params": [table.weight], "lr": 0.3}])
    expected, squares = table.weight.detach().numpy().copy(), np.zeros(9)
    for _ in range(5):
        ids, pull = torch.randint(8, (6,)), torch.randn(6, 4)
        optimizer.zero_grad()
        (table(ids) * pull).sum().backward()
        optimizer.step()
        for row in set(ids.tolist()):
            gradient = pull[ids == row].sum(0).numpy()
            squares[row] += np.mean(gradient**2)
            expected[row] -= 0.3 * gradient / squares[row] ** 0.5
    np.testing.assert_allclose(table.weight.detach(), expected, atol=1e-6)


def test_sparse_gradients_train_as_dense_ones_do_with_clipping_and_micro_batches(small, monkeypatch):
    words = *small, "ideas.bigram_rows=true", "optim.clip=0.05", "train.micro_batch_size=2"
    sparse = weights_of(train(*words))
    monkeypatch.setattr(TrainingModule, "set_sparse", lambda *_: None)
    torch.testing.assert_close(weights_of(train(*words, "run.root=dense")), sparse, atol=2e-3, rtol=0)
    assert sparse["embedding.table.weight"].count_nonzero()


def test_a_table_resumes_exactly(small, in_step):
    words = *small, "ideas.bigram_rows=true", "train.save_every=2"
    whole = train(*words, "run.root=whole")

    def stop(module):
        raise Stopped(2)

    in_step(6, stop)
    with pytest.raises(SystemExit):
        train(*words)
    assert same_weights(train(*words), whole)


def test_a_plug_ins_optimizer_leaves_the_table_to_its_own(small, tmp_path):
    code = "import lm, torch\n@lm.optimizer\ndef plain(model, lr=0.1): return torch.optim.SGD(model.parameters(), lr)\n"
    (tmp_path / "plain.py").write_text(code, encoding="utf-8")
    job = job_of(*small, "ideas.bigram_rows=true", "plugins=plain.py", "optim=plain")
    model = starting_model(job, load_corpus(job.config).tokenizer)
    holders = [
        type(part)
        for part in TrainingModule(model, job).optimizer.every_part
        for group in part.param_groups
        if any(weight is model.embedding.table.weight for weight in group["params"])
    ]
    assert holders == [RowAdagrad]


@pytest.mark.parametrize("asked", [{}, {"lr": 1, "weight_decay": 0.1}, {"lr": 1, "adamw": True}])
def test_what_row_training_would_ignore_is_refused(asked):
    model = small_model()
    with pytest.raises(UserError, match="by_rows"):
        model.optimize(model.embedding, by_rows=True, **asked)
