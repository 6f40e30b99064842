"""Interpolating a network's prediction with simpler predictors, as a mixture of experts (Jacobs et al. 1991).

An expert gives one or more sets of votes. Each set is a sparse distribution over the next token, which need not sum
to 1. A gate weighs the sets anew at each token.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lm.errors import UserError
from lm.model.context import Cursor

NO_TOKEN = -1
FEATURES_PER_SET = 4
UNFITTED_BIAS = -8.0  # the experts count for almost nothing until the gate is fitted
SILENT_BIAS = -50.0
TINY = 1e-30
RIDGE = 3.0
FITTING_STEPS = 40


class Past(NamedTuple):
    """All that the model has read. The next token is wanted after each of the last `time` places."""

    ids: Tensor  # (batch, length), with NO_TOKEN for padding
    hidden: Tensor  # (batch, length, d_model)
    time: int


class Votes(NamedTuple):
    """Sparse, unnormalised expert distributions: one for each set."""

    tokens: Tensor  # broadcasts to the votes
    votes: Tensor  # (batch, time, sets, slots), each 0 or more
    evidence: Tensor  # broadcasts to (batch, time, sets): how much text they rest on


class Distributions(NamedTuple):
    """What the network and each expert predict, and the features from which the gate weighs them."""

    network: Tensor  # (batch, time, vocab_size)
    experts: list[Votes]
    totals: Tensor  # (batch, time, all sets): what each expert distribution sums to
    features: Tensor  # (batch, time, features)

    def probabilities_of(self, targets: Tensor) -> Tensor:
        """Return the network's and then each expert's probability of targets of shape (batch, time)."""
        hits = [(votes * (tokens == targets[..., None, None])).sum(3) for tokens, votes, _ in self.experts]
        return torch.cat((self.network.gather(2, targets[..., None]), torch.cat(hits, 2) / (self.totals + TINY)), 2)


ExpertFunction = Callable[[Past], tuple[Tensor, Tensor, Tensor]]


class Mixer(nn.Module):
    """Holds the experts and the gate. Each distribution is normalised, as are the weights, so the mixture sums to 1."""

    gate: Tensor  # from the features and a 1, to the log odds of each expert against the network

    def __init__(self) -> None:
        super().__init__()
        self.voters = nn.ModuleList()  # the experts, under the name that stored weights have
        self.sets: list[int] = []
        self.copies = [False]  # for the network and then each set, whether it tends to write a passage out again
        self.copying = 1.0  # the share of their weight that those get; it is less only while tokens are sampled
        self._recorded: list[Distributions] | None = None

    def add(self, expert: nn.Module, sets: int) -> None:
        self.voters.append(expert)
        self.sets.append(sets)
        self.copies += [index >= getattr(expert, "first_copying_set", sets) for index in range(sets)]
        gate = torch.zeros(FEATURES_PER_SET * sum(self.sets) + 2, sum(self.sets))
        gate[-1] = UNFITTED_BIAS
        self.register_buffer("gate", gate)

    def silence(self) -> None:
        """Leave the network's prediction as it is, until the gate is fitted."""
        if self.voters:
            self.gate[-1] = SILENT_BIAS

    @property
    def readers(self) -> list[Any]:
        return [expert.read_text for expert in self.voters if hasattr(expert, "read_text")]

    def forward(
        self,
        logits: Tensor,
        ids: Tensor,
        hidden: Tensor,
        cursor: Cursor | None = None,
        mask: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        """Return the log of the mixed probabilities. The arguments are the network's inputs and outputs."""
        if cursor:
            ids, hidden = cursor.all_ids, cursor.extend(hidden, dim=1)
        if mask is not None:
            ids = ids.where((mask if mask.dim() == 2 else mask[:, -1]).bool(), NO_TOKEN)
        past = Past(ids, hidden.float(), logits.size(1))
        network = logits.softmax(2)
        experts = [_checked(expert(past), sets, logits) for expert, sets in zip(self.voters, self.sets, strict=True)]
        totals, features = _totals_and_features(experts, network)
        if self._recorded is not None:
            self._recorded.append(Distributions(network, experts, totals, features))
            return logits
        weights = _mixture_weights(features, totals, self.gate)
        if self.copying < 1:
            weights *= weights.new_tensor([self.copying if copies else 1 for copies in self.copies])
            weights /= weights.sum(2, keepdim=True)
        mixed = network.mul_(weights[..., :1])
        scales = (weights[..., 1:] / (totals + TINY)).split(self.sets, 2)
        for (tokens, votes, _), scale in zip(experts, scales, strict=True):
            weighted = scale[:, :, None] @ votes if tokens.size(2) == 1 else scale[..., None] * votes
            mixed.scatter_add_(2, tokens.flatten(2), weighted.flatten(2))
        return mixed.add_(TINY).log_()

    @contextmanager
    def recording(self) -> Iterator[list[Distributions]]:
        """Inside, each pass adds its distributions to the list, and mixes nothing."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def fit(self, features: Tensor, totals: Tensor, probabilities: Tensor) -> None:
        """Fit the gate by maximum likelihood with a ridge penalty. Each row describes one held-out token."""
        centre = features.mean(0)
        spread = features.std(0, correction=0) + 0.01
        standard = (features - centre) / spread
        gate = torch.zeros_like(self.gate, device="cpu", requires_grad=True)
        optimizer = torch.optim.LBFGS([gate], max_iter=FITTING_STEPS, history_size=10, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            nats = -((_mixture_weights(standard, totals, gate) * probabilities).sum(1) + TINY).log().sum()
            total = (nats + RIDGE * gate[:-1].square().sum() + gate[-1].square().sum() / 100) / len(features)
            total.backward()
            return total

        optimizer.step(loss)
        slopes = gate.detach()[:-1] / spread[:, None]
        self.gate.copy_(torch.cat((slopes, gate.detach()[-1:] - centre @ slopes)))


def _totals_and_features(experts: list[Votes], network: Tensor) -> tuple[Tensor, Tensor]:
    """The gate goes by each set's total, evidence, agreement with the network and largest vote."""
    summaries = []
    for tokens, votes, evidence in experts:
        own = network.gather(2, tokens.flatten(2)).sqrt_().view(tokens.shape)
        agreement = (votes @ own.mT)[..., 0] if tokens.size(2) == 1 else (votes * own).sum(3)
        summaries.append(torch.stack((votes.sum(3), agreement, votes.amax(3), evidence)))
    totals, agreement, most, evidence = torch.cat(summaries, 3)
    agreed = (agreement / (totals + TINY)).masked_fill(totals == 0, 1)
    logs = torch.cat((totals + 1, evidence + 1, agreed + 1e-9, network.amax(2, keepdim=True)), 2).log()
    return totals, torch.cat((logs, most / (totals + TINY)), 2)


def _mixture_weights(features: Tensor, totals: Tensor, gate: Tensor) -> Tensor:
    """Return the network's weight and then each expert's. An expert whose total is small gets little, or none."""
    odds = features @ gate[:-1] + gate[-1] + (totals / (totals + 1)).log()
    return nn.functional.pad(odds, (1, 0)).softmax(-1)


def _checked(returned: tuple[Tensor, Tensor, Tensor], sets: int, logits: Tensor) -> Votes:
    shape = *logits.shape[:2], sets
    try:
        tokens, votes, evidence = returned
        if votes.shape[:-1] == shape:
            tokens = tokens.clamp(min=0).expand(*shape[:2], -1, votes.size(3))
            return Votes(tokens, votes.float(), evidence.float().expand(shape))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        pass
    raise UserError(
        f"The function given to model.mix_in must return tokens, votes and evidence. Give the votes the shape "
        f"{(*shape, 'slots')}, the tokens four dimensions that broadcast to that, and the evidence the first three."
    )
