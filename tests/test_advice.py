"""Every command and setting in lm's messages and help is one that a shell passes on whole, and that lm knows."""

import argparse
import ast
import importlib
import re
import shlex
from pathlib import Path

import lm
from lm.cli import COMMANDS
from lm.config.settings import GROUPS, SWEEP_KEYS, is_key

QUOTED = re.compile(r"quote\(|Command\(")
# Such a value is the user's own, and may have spaces.
ADVISED_VALUE = re.compile(
    r"\b(?:with|[Ss]et|[Aa]dd|[Ww]rite|[Uu]se|[Gg]ive):? "
    r"(?:run\.resume=|run\.extend=|train\.init_from=|plugins=|experiment=|data\.\w+=|--config\S* )«(\d+)»"
)


def messages():
    """Each string of the source, with a numbered mark for every value that is put in, and the code of those values."""
    for file in Path(lm.__file__).parent.rglob("*.py"):
        source = file.read_text(encoding="utf-8")
        variables = {f"{{{name}}}": code for name, code in re.findall(r"(\w+) = (.*quote.*)", source)}
        waiting = [ast.parse(source)]
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.JoinedStr):
                parts = enumerate(node.values)
                text = "".join(part.value if isinstance(part, ast.Constant) else f"«{at}»" for at, part in parts)
                yield text, [variables.get(code, code) for code in map(ast.unparse, node.values)]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value, []
            elif not isinstance(node, ast.Expr) or isinstance(node.value, ast.Call | ast.Yield | ast.YieldFrom):
                waiting += ast.iter_child_nodes(node)


def flags_of(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"lm.commands.{'import_' if command == 'import' else command}").add_arguments(parser)
    return re.findall(r"--[\w-]+", parser.format_help())


def test_advice_works_when_pasted():
    faults = []
    commands = 0
    for text, values in messages():
        marks = ADVISED_VALUE.findall(text)
        for command, rest in re.findall(
            rf"\blm ({'|'.join(COMMANDS)})((?: [-«A-Z][^`#\n]*?)?)(?:  |[`#\n,]|\. |$)", text
        ):
            commands += 1
            words = shlex.split(rest)
            faults += [text for word in words if word.startswith("--") and word not in flags_of(command)]
            marks += re.findall(r"^ «(\d+)»(?! seeds)", rest)
        faults += [text for mark in marks if not QUOTED.search(values[int(mark)])]
        for key in re.findall(
            r"(?<![\w.«»-])((?:model|data|tokenizer|loss|optim|train|run|hardware|ablation)\.[a-z_]+)=", text
        ):
            faults += [] if is_key(key) or key in (*SWEEP_KEYS, *GROUPS) else [text]
        # A shell would expand these brackets and braces.
        faults += re.findall(r"\b(?:with|[Ss]et|[Aa]dd|as|[Ww]rite) [\w.]+=[\[{(<*].*", text)
    assert commands > 10
    assert not faults
