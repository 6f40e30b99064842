"""YAML whose aliases cannot make a few lines stand for more than any machine holds."""

from typing import Any

import yaml

SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # in Python, parsing is most of a large report's time
MOST_REPEATED = 20_000


def load_yaml(text: bytes) -> Any:
    if b"*" in text:
        require_few_repeats(yaml.compose(text, SAFE_LOADER))
    return yaml.load(text, SAFE_LOADER)


def require_few_repeats(root: yaml.Node | None) -> None:
    seen = set()
    repeated = 0
    waiting = [root] if root else []
    while waiting:
        node = waiting.pop()
        repeated += id(node) in seen
        seen.add(id(node))
        if repeated > MOST_REPEATED:
            raise yaml.YAMLError(f"its aliases (*name) repeat more than {MOST_REPEATED:,} values")
        if isinstance(node, yaml.MappingNode):
            waiting += [part for entry in node.value for part in entry]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
