"""Running lm-evaluation-harness's tasks on a model, with the network closed unless the user opens it."""

import difflib
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from statistics import fmean
from typing import Any
from unittest.mock import patch

from lm.console import warn
from lm.errors import UserError, import_extra, require_choice
from lm.files import user_path
from lm.inference.language_model import LanguageModel


def run_tasks(
    model: LanguageModel,
    tasks: Sequence[str],
    limit: int | None = None,
    fewshot: int | None = None,
    download: bool = False,
    chat: bool = True,
) -> dict[str, Any]:
    """Return the harness's own results. A task is one of its names, or a YAML file.

    A chat model is asked in its chat format, unless `chat` is off.
    """
    harness = import_extra("lm_eval", "harness")
    # lm shows neither the commit nor the environment, and finding them takes seconds and prints git's complaints.
    quiet = patch.multiple("lm_eval.evaluator", create=True, get_git_commit_hash=str, add_env_info=lambda _: None)
    with _network(download), quiet:
        from lm.inference.harness_model import HarnessModel

        adapter = HarnessModel(model, model.roles if chat else None)
        specs, manager = _find(tasks)
        try:
            results = harness.simple_evaluate(
                adapter,
                tasks=specs,
                task_manager=manager,
                limit=limit,
                num_fewshot=fewshot,
                apply_chat_template=bool(adapter.roles),
                fewshot_as_multiturn=bool(adapter.roles),
            )
        except UserError:
            raise
        except Exception as error:  # a task is configuration and code, and can fail in any way
            closed = not download and ("offline" in repr(error).lower() or isinstance(error, ConnectionError))
            hint = (
                "Add --download to lm eval --tasks, to fetch what it needs."
                if closed
                else "Check the task and its data."
            )
            reason = " ".join(str(error).split())[:500].rstrip(".")
            raise UserError(
                f"The harness failed on {', '.join(tasks)} ({type(error).__name__}: {reason}). {hint}"
            ) from error
    if cut := sum(length > adapter.context for length in adapter.prompt_lengths):
        warn(
            f"{cut:,} of {len(adapter.prompt_lengths):,} prompts are longer than the model's context of "
            f"{adapter.context} tokens, so it saw only their ends."
        )
    return results


def figures_of(results: dict[str, Any]) -> dict[str, Any]:
    """Give the value and its standard error, by task and metric."""
    figures: dict[str, Any] = {}
    for task, found in results["results"].items():
        for metric, _, kept in (key.partition(",") for key in found):
            if kept and not metric.endswith("_stderr"):
                numbers = {"value": found[f"{metric},{kept}"], "stderr": found.get(f"{metric}_stderr,{kept}")}
                name = metric if kept == "none" else f"{metric} ({kept})"
                figures.setdefault(task, {})[name] = {key: _number(number) for key, number in numbers.items()}
    return figures


def is_task(name: str) -> bool:
    with suppress(UserError):
        import_extra("lm_eval", "harness")
        return bool(_find([name.partition(":")[0]]))
    return False


def task_score(model: LanguageModel, name: str) -> tuple[Any, str | None, list[str]]:
    """Score TASK by its first metric, or TASK:METRIC. Return the numbers, their direction and the task's files."""
    given, _, metric = name.partition(":")
    results = run_tasks(model, [given])
    figures = figures_of(results)
    task = given if given in figures else next(iter(figures))
    metric = metric or next(iter(figures[task]))
    require_choice(f"The metric of {given}", metric, figures[task])
    value = figures[task][metric]["value"]
    values: list[Any] = [_number(sample.get(metric)) for sample in results["samples"].get(task, ())]
    # A metric such as perplexity is no mean over the examples.
    is_mean = value is not None and values and None not in values and math.isclose(fmean(values), value)
    better = {True: "higher", False: "lower"}.get(results["higher_is_better"].get(task, {}).get(metric))
    texts = [given, *re.findall(r"'([^']+)'", repr(results["configs"].get(task, {}).get("dataset_kwargs")))]
    files = [str(path.absolute()) for path in map(user_path, texts) if path.is_file()]
    return values if is_mean else value, better, files


def _number(value: Any) -> float | None:
    """The harness writes "N/A" for none."""
    with suppress(TypeError):
        return float(value) if math.isfinite(value) else None
    return None


def _find(tasks: Sequence[str]) -> tuple[list[str], Any]:
    from lm_eval.tasks import TaskManager

    files = {task: user_path(task) for task in tasks if task.endswith((".yaml", ".yml"))}
    for file in files.values():
        if not file.is_file():
            raise UserError(f"There is no task file {file}. Check the path.")
    # A group names other tasks: the harness's own, or those in the files beside it.
    groups = [file.parent for file in files.values() if re.search(rb"(?m)^group:", file.read_bytes())]
    # Listing the harness's thousands of tasks takes many seconds.
    manager = TaskManager(include_path=groups, include_defaults=bool(groups) or len(files) < len(tasks))
    for name in tasks:
        if name not in files and name not in manager.all_tasks:
            near = difflib.get_close_matches(name, manager.all_tasks)
            hint = f"Did you mean {' or '.join(near)}?" if near else "`lm_eval ls tasks` lists them."
            raise UserError(f"The harness has no task {name!r}, and that is not a .yaml file. {hint}")
    return [str(files.get(task, task)) for task in tasks], manager


@contextmanager
def _network(download: bool) -> Iterator[None]:
    """Left alone, `datasets` reports even a local file's loading to Hugging Face, and metrics are fetched by name."""
    import datasets.config
    import huggingface_hub.constants

    closed: dict[str, Any] = {} if download else {"HF_HUB_OFFLINE": True}
    for_metrics = {"HF_UPDATE_DOWNLOAD_COUNTS": "0"} | ({} if download else {"HF_EVALUATE_OFFLINE": "1"})
    with (
        patch.multiple(datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False, **closed),
        patch.multiple(huggingface_hub.constants, HF_HUB_DISABLE_TELEMETRY=True, **closed),
        patch.dict(os.environ, for_metrics),
    ):
        yield
