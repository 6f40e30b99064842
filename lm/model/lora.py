"""Low-rank adapters (LoRA, Hu et al. 2021), by peft. A model has them only while it trains."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lm.errors import import_extra
from lm.model.layers import is_linear
from lm.model.transformer import Transformer

ALPHA = 32  # an adapter counts ALPHA / rank times, so that one learning rate suits every rank


def add_adapters(model: Transformer, rank: int, seed: int, known_tokens: int) -> None:
    """Freeze the model, and give each of its linear maps an adapter.

    What ideas have added goes on training in full. So do the tokens after `known_tokens`, such as new speakers.
    """
    peft = import_extra("peft", "hf")
    of_ideas = {model.get_parameter(name) for names in model.additions.ideas.values() for name in names}
    frozen = set(model.parameters()) - of_ideas
    trained = [weight for weight in of_ideas if weight.requires_grad]
    parts = {name: part for name, part in model.named_modules() if part._parameters.get("weight") in frozen}
    heads = {part for member in model.members for part in member.head.modules()}
    tables = [part for part in parts.values() if isinstance(part, nn.Embedding) or part in heads]
    # A router of experts may be a linear map that returns more than a tensor.
    maps = [name for name, part in parts.items() if is_linear(part) and part not in heads and "router" not in name]
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=ALPHA, target_modules=maps), model)
    for weight in trained:
        weight.requires_grad_()
    new_rows: dict[Tensor, NewRows] = {}  # a tied head shares them with the embedding
    for table in tables:
        matrix: Any = table.weight
        if len(matrix) == model.vocab_size > known_tokens:
            rows = new_rows.setdefault(matrix, NewRows(matrix[known_tokens:]))
            parametrize.register_parametrization(table, "weight", rows)
    named = model.named_parameters(remove_duplicate=False)
    model.additions.frozen = {name for name, weight in named if weight in frozen}


def merge_adapters(model: Transformer) -> None:
    """Add any adapters to the weights, which leaves a plain model."""
    if not model.additions.frozen:
        return
    adapted = import_extra("peft", "hf").tuners.lora.LoraLayer
    for name, part in list(model.named_modules()):
        if isinstance(part, adapted):
            part.merge()
            model.set_submodule(name, part.get_base_layer())
        elif f"{name}.parametrizations.weight.original" in model.additions.frozen:
            parametrize.remove_parametrizations(part, "weight")
    model.additions.frozen = set()


class NewRows(nn.Module):
    """The last rows of a frozen table, as a parameter of their own."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = nn.Parameter(rows.clone())

    def forward(self, table: Tensor) -> Tensor:
        # They are written into the table itself. torch.cat would copy all of it, for every token that is generated.
        whole: Any = table.data
        whole[torch.arange(-len(self.rows), 0)] = self.rows
        whole.last_rows = self.rows  # for the loss, which then spares itself the gradient of the others
        return whole
