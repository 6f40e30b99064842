"""The ideas and the optimizer that one run or model uses, with their options."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lm.ideas.apply import apply_ideas
from lm.model.transformer import Transformer
from lm.plugins.catalog import Definition
from lm.plugins.loading import blaming


@dataclass(frozen=True)
class Choice:
    """An idea or an optimizer with its options, ready to be called."""

    definition: Definition
    options: dict[str, Any]

    def __call__(self, *arguments: Any) -> Any:
        with blaming(f"The {self.definition.kind} {self.definition.name}"):
            return self.definition.with_options(self.options)(*arguments)


@dataclass(frozen=True)
class Ideas:
    """All that it takes to make a plain model into this one, in any process."""

    chosen: Mapping[str, Choice]
    seed: int

    def __bool__(self) -> bool:
        return bool(self.chosen)

    def applied_to(self, model: Transformer) -> Transformer:
        return apply_ideas(model, self.chosen, self.seed)

    def only(self, names: Iterable[str]) -> "Ideas":
        return Ideas({name: self.chosen[name] for name in names}, self.seed)

    @property
    def are_built_in(self) -> bool:
        return all(choice.definition.built_in for choice in self.chosen.values())

    @property
    def only_mix(self) -> bool:
        """Whether they leave the network as it is. Those need neither weights to edit nor checks that run it."""
        return self.are_built_in and self.chosen.keys() <= {"counts", "recent"}

    @property
    def title(self) -> str:
        """Their name in a message, written to start a sentence."""
        names = ", ".join(sorted(self.chosen))
        if len(self.chosen) > 1:
            return f"One of the ideas {names}"
        return f"The idea {names}" if names else "The model"


NO_IDEAS = Ideas({}, 0)
