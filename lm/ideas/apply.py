"""Applying ideas to a built model. An export to transformers carries this file along."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lm.errors import UserError
from lm.ideas.parts import accept_any_call, seeing_through_wrappers
from lm.model.additions import Treatment
from lm.model.attention import Attention
from lm.model.init import stream_seed
from lm.model.layers import Head
from lm.model.transformer import Transformer


def apply_ideas(model: Transformer, ideas: Mapping[str, Callable[[Transformer], object]], seed: int) -> Transformer:
    """In the order of their names. Each draws from a stream of its own, and what it makes is kept as it made it."""
    if not ideas:
        return model
    config, treatments = model.config, usual_treatments(model)
    makers: dict[Tensor, str | None] = dict.fromkeys(model.parameters())
    accept_any_call(model)
    for name in sorted(ideas):
        model.config, model.additions.ideas[name] = replace(config), []
        with _own_stream(stream_seed(seed, "idea", name)), seeing_through_wrappers(model):
            returned = ideas[name](model)
        _require_in_place(name, model, returned, config_kept=vars(model.config) == vars(config))
        _tie_head(name, model)
        accept_any_call(model)
        makers = dict.fromkeys(model.parameters(), name) | makers
        treatments = usual_treatments(model) | treatments
        _take_requests(name, model, treatments)
    for path, parameter in model.named_parameters():
        model.additions.treatments[path] = treatments[parameter]
        if maker := makers[parameter]:
            model.additions.ideas[maker].append(path)
    for module in model.modules():
        module._non_persistent_buffers_set.clear()  # stored, a buffer is the same after any resume, load or export
    return model


def usual_treatments(model: Transformer) -> dict[Tensor, Treatment]:
    """Muon is for the matrices of linear layers, except those between tokens and vectors."""
    in_blocks = set(model.blocks.modules())
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    # Orthogonalised as one matrix, v's far larger gradient would take nearly all of the update from q and k.
    attentions = [module for module in model.modules() if isinstance(module, Attention)]
    fused = {part: attention.widths for attention in attentions for part in attention.qkv.modules()}
    matrices: dict[Tensor, tuple[int, ...]] = {}
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight not in tables:
            is_head = module.out_features == model.vocab_size and module not in in_blocks
            stacked = module in fused and module.out_features == sum(fused[module])
            matrices[module.weight] = () if is_head else fused[module] if stacked else (module.out_features,)
    return {parameter: Treatment(matrices.get(parameter, ())) for parameter in model.parameters()}


@contextmanager
def _own_stream(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _require_in_place(name: str, model: Transformer, returned: object, config_kept: bool) -> None:
    if isinstance(returned, nn.Module) and returned is not model:
        raise UserError(f"The idea {name} returns a module, which would not be used. Put it into the model instead.")
    if not config_kept:
        raise UserError(
            f"The idea {name} changes model.config, but the model is already built. Set that model.* key instead."
        )
    if not isinstance(model.blocks, nn.ModuleList | nn.Sequential):
        raise UserError(
            f"The idea {name} leaves model.blocks as something other than a list. Make it an nn.ModuleList."
        )
    if not isinstance(model.head, nn.Module):
        raise UserError(f"The idea {name} leaves model.head empty. Give it a module from hidden states to logits.")


def _tie_head(name: str, model: Transformer) -> None:
    """A head that is tied follows the embedding to its new table."""
    present, shape = set(model.modules()), (model.vocab_size, model.config.d_model)
    for head in present:
        if isinstance(head, Head) and not present.issuperset(head.tied_to):
            tables = [
                part
                for part in model.embedding.modules()
                if getattr(getattr(part, "weight", None), "shape", None) == shape
            ]
            if len(tables) != 1:
                raise UserError(
                    f"The idea {name} removes the embedding table that the head shares. Give the model a head of its "
                    "own: model.head = nn.Linear(model.config.d_model, model.vocab_size, bias=False)."
                )
            head.tied_to = (tables[0],)


def _take_requests(name: str, model: Transformer, treatments: dict[Tensor, Treatment]) -> None:
    present = set(model.parameters())
    for parameters, changes in model.requests:
        if not parameters or not present.issuperset(parameters):
            raise UserError(
                f"The idea {name} calls model.optimize on something that holds no parameter of the model. Put it into "
                "the model; a tied head's weight belongs to model.embedding."
            )
        treatments |= {parameter: replace(treatments[parameter], **changes) for parameter in parameters}
    model.requests.clear()
