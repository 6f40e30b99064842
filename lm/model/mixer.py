"""Mixing a network's prediction with the votes of simpler predictors, by weights that follow the place in the text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lm.errors import UserError

NO_TOKEN = -1
CLUES_PER_SET = 4
UNFITTED_BIAS = -8.0  # votes count for almost nothing until they have been tried
TINY = 1e-30
RIDGE = 3.0
FITTING_STEPS = 40


class Past(NamedTuple):
    """All that the model has read. The next token is wanted after each of the last `time` places."""

    ids: Tensor  # (batch, length), with NO_TOKEN for padding
    hidden: Tensor  # (batch, length, d_model)
    time: int


class Votes(NamedTuple):
    tokens: Tensor  # broadcasts to the votes
    votes: Tensor  # (batch, time, sets, slots), each 0 or more
    evidence: Tensor  # broadcasts to (batch, time, sets): how much text they rest on


class Opinions(NamedTuple):
    """What the network and each set of votes predict, and the clues to which of them is right."""

    network: Tensor  # (batch, time, vocab_size)
    ballots: list[Votes]
    totals: Tensor  # (batch, time, all sets)
    clues: Tensor  # (batch, time, clues)

    def chances_of(self, targets: Tensor) -> Tensor:
        """The network's and then each set's, for targets of shape (batch, time)."""
        hits = [(ballot.votes * (ballot.tokens == targets[..., None, None])).sum(3) for ballot in self.ballots]
        return torch.cat((self.network.gather(2, targets[..., None]), torch.cat(hits, 2) / (self.totals + TINY)), 2)


Voter = Callable[[Past], tuple[Tensor, Tensor, Tensor]]


class Mixer(nn.Module):
    """Each set of votes is scaled to sum to 1, and so are their shares. So the mix sums to 1, whatever the votes."""

    gate: Tensor  # from the clues and a 1, to the log odds of each set against the network

    def __init__(self) -> None:
        super().__init__()
        self.voters = nn.ModuleList()
        self.sets: list[int] = []
        self._heard: list[Opinions] | None = None

    def add(self, voter: nn.Module, sets: int) -> None:
        self.voters.append(voter)
        self.sets.append(sets)
        gate = torch.zeros(CLUES_PER_SET * sum(self.sets) + 2, sum(self.sets))
        gate[-1] = UNFITTED_BIAS
        self.register_buffer("gate", gate)

    @property
    def readers(self) -> list[Callable[[Tensor, Tensor], object]]:
        return [voter.read_text for voter in self.voters if hasattr(voter, "read_text")]  # type: ignore[misc]

    def forward(self, logits: Tensor, past: Past) -> Tensor:
        """The log of the mixed probabilities."""
        opinions = self._opinions(logits, past)
        if self._heard is not None:
            self._heard.append(opinions)
            return logits
        shares = _shares(opinions.clues, opinions.totals, self.gate)
        mixed = opinions.network.mul_(shares[..., :1])
        scales = (shares[..., 1:] / (opinions.totals + TINY)).split(self.sets, 2)
        for (tokens, votes, _), scale in zip(opinions.ballots, scales, strict=True):
            weighted = scale[:, :, None] @ votes if tokens.size(2) == 1 else scale[..., None] * votes
            mixed.scatter_add_(2, tokens.flatten(2), weighted.flatten(2))
        return mixed.add_(TINY).log_()

    @contextmanager
    def listening(self) -> Iterator[list[Opinions]]:
        """Inside, each pass adds its opinions to the list, and mixes nothing."""
        self._heard = []
        try:
            yield self._heard
        finally:
            self._heard = None

    def fit(self, clues: Tensor, totals: Tensor, chances: Tensor) -> None:
        """Choose the gate that would have predicted some tokens best. Each of those is a row."""
        centre = clues.mean(0)
        spread = clues.std(0, correction=0) + 0.01
        standard = (clues - centre) / spread
        gate = torch.zeros_like(self.gate, device="cpu", requires_grad=True)
        optimizer = torch.optim.LBFGS([gate], max_iter=FITTING_STEPS, history_size=10, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            nats = -((_shares(standard, totals, gate) * chances).sum(1) + TINY).log().sum()
            total = (nats + RIDGE * gate[:-1].square().sum() + gate[-1].square().sum() / 100) / len(clues)
            total.backward()
            return total

        optimizer.step(loss)
        slopes = gate.detach()[:-1] / spread[:, None]
        self.gate.copy_(torch.cat((slopes, gate.detach()[-1:] - centre @ slopes)))

    def _opinions(self, logits: Tensor, past: Past) -> Opinions:
        network = logits.softmax(2)
        ballots = [_checked(voter(past), sets, logits) for voter, sets in zip(self.voters, self.sets, strict=True)]
        summaries = torch.cat([_summary(ballot, network) for ballot in ballots], 3)
        totals, agreement, most, evidence = summaries.unbind(2)
        shares = torch.stack((agreement, most), 2) / (totals[:, :, None] + TINY)
        agreed = shares[:, :, 0].masked_fill(totals == 0, 1)
        logs = torch.cat((totals + 1, evidence + 1, agreed + 1e-9, network.amax(2, keepdim=True)), 2).log()
        return Opinions(network, ballots, totals, torch.cat((logs, shares[:, :, 1]), 2))


def _summary(ballot: Votes, network: Tensor) -> Tensor:
    """Four numbers for each set, as (batch, time, 4, sets). The second says how far the network agrees."""
    tokens, votes, evidence = ballot
    own = network.gather(2, tokens.flatten(2)).sqrt_().view(tokens.shape)
    agreement = (votes @ own.mT)[..., 0] if tokens.size(2) == 1 else (votes * own).sum(3)
    return torch.stack((votes.sum(3), agreement, votes.amax(3), evidence), 2)


def _shares(clues: Tensor, totals: Tensor, gate: Tensor) -> Tensor:
    """The network's, and then each set's. A set with a faint vote gets little, and one without a vote gets none."""
    odds = clues @ gate[:-1] + gate[-1] + (totals / (totals + 1)).log()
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
