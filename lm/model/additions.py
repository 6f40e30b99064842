"""What ideas have done to a model, beyond its modules."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ParameterGroup:
    """The settings by which a parameter is optimized, like those of a group in torch. None is the run's own."""

    matrices: tuple[int, ...] = ()  # the rows of each hidden matrix that is stacked in it, for Muon; none is for AdamW
    lr: float | None = None
    weight_decay: float | None = None
    by_rows: bool = False  # a table for RowAdagrad, whatever the run's optimizer


@dataclass
class Additions:
    """What the ideas have recorded about a model."""

    ideas: dict[str, list[str]] = field(default_factory=dict)  # each with the names of the parameters that it made
    parameter_groups: dict[str, ParameterGroup] = field(default_factory=dict)  # by parameter name
    empty_buffers: set[str] = field(default_factory=set)  # which the training text may fill to any size
    cacheable: bool = True  # false if an idea gives other results under the cache, or beside padding
