"""Show a model's parameters, FLOPs and memory, without training it."""

import argparse
from collections.abc import Mapping

from lm.commands import add_plugin_flag
from lm.console import say, warn
from lm.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for training, such as model=micro_ple")
    add_plugin_flag(parser, "the same as plugins=FILE")


def run(args: argparse.Namespace) -> None:
    from lm.config.expand import expand

    if args.plugins and any(given.lstrip("+").startswith("plugins=") for given in args.overrides):
        raise UserError("--plugin and plugins= are the same thing. Use one of them.")
    plugins = [f"plugins=[{','.join(map(repr, args.plugins))}]"] if args.plugins else []
    specs = expand([*args.overrides, *plugins], training=False).specs
    if len({spec.arm for spec in specs}) > 1:
        raise UserError("That is a sweep of several models. Give each key one value.")
    if withheld := specs[0].withheld_plugins:
        raise UserError(f"That run names the plug-in {withheld[0]}, which lm runs only if you do. Add --plugin FILE.")

    from lm.ideas.examine import flops_by_idea
    from lm.launch.planning.planner import sketch_job
    from lm.model.init import non_embedding_parameter_count, parameter_count, parameters_by_part
    from lm.reporting.pages.document import counted
    from lm.training.measuring import inference_memory, model_to_count, training_memory

    job, vocab_size = sketch_job(specs[0].config)
    config = job.config
    shape = config.model
    model = model_to_count(job, vocab_size)
    for warning in job.model_facts.warnings:
        warn(warning)
    ideas = f", with {', '.join(config.ideas)}" if config.ideas else ""
    say(
        f"{shape.arch}: {counted(shape.n_layers, 'layer')}, width {shape.d_model}, {counted(shape.n_heads, 'head')}, "
        f"feed-forward {shape.ff_width}, context {shape.context}, vocabulary {vocab_size:,}{ideas}"
    )
    total = parameter_count(model)
    without_embeddings = non_embedding_parameter_count(model)
    _section("Parameters", parameters_by_part(model) | {"total": total, "without embeddings": without_embeddings})
    flops = {"forward": job.model_facts.forward_flops, "training": job.flops_per_token}
    for name, added in flops_by_idea(shape, vocab_size, job.own_code.ideas).items():
        flops[f"of that, ideas.{name}"] = 3 * added
    _section("FLOPs per token", flops)
    if not config.train.minutes:  # which only timing turns into tokens
        budget = {"tokens": job.tokens, "tokens per parameter": round(job.tokens / total, 2)}
        _section("Training budget", budget | {"FLOPs": job.flops})
    training = f"training ({job.hardware.precision}, {job.micro_batch_size} at a time)"
    _section(
        f"Tensor memory on {job.device} for a batch of {config.train.batch_size} x {shape.context}, in MiB",
        {
            training: _mebibytes(training_memory(job, vocab_size)),
            "inference (fp32)": _mebibytes(inference_memory(job, vocab_size)),
        },
    )


def _mebibytes(size: int | None) -> float | str:
    return "not known without a run" if size is None else round(size / 2**20, 1)


def _section(title: str, rows: Mapping[str, float | str]) -> None:
    say(f"\n{title}")
    for name, value in rows.items():
        say(f"  {name:<36}{value if isinstance(value, str) else format(value, ','):>22}")
