"""Show a model's parameters, FLOPs and memory, without building it."""

import argparse

from lm.console import say
from lm.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for training, such as model=micro_ple")


def run(args: argparse.Namespace) -> None:
    from lm.config.expand import expand

    cells = expand(args.overrides).cells
    if len({repr(cell.levels) for cell in cells}) > 1:
        raise UserError("That is a sweep of several models. Give each key one value.")
    config = cells[0].config

    from lm.launch.estimates import inference_memory, training_memory
    from lm.model import size
    from lm.model.init import weightless_model
    from lm.training.hardware import resolve_hardware
    from lm.training.job import load_corpus, training_batches
    from lm.training.module import micro_batch_size

    hardware, tokens_per_pass = resolve_hardware(config.hardware), 0
    if config.train.epochs or config.train.init_from or config.tokenizer.path or config.tokenizer.type == "char":
        corpus = load_corpus(config)  # the config alone does not give the vocabulary, or the run's length
        config.tokenizer.vocab_size = corpus.tokenizer.vocab_size
        tokens_per_pass = training_batches(config, corpus).tokens_per_pass
    shape, model = config.model, weightless_model(config.model, config.tokenizer.vocab_size)
    total = size.parameter_count(model)
    tokens = config.tokens_per_step * config.train.total_steps(config.tokens_per_step, tokens_per_pass)
    at_once = micro_batch_size(config, hardware.device)

    say(
        f"{shape.arch}: {shape.n_layers} layers, width {shape.d_model}, {shape.n_heads} heads, "
        f"feed-forward {shape.ff_width}, context {shape.context}, vocabulary {model.vocab_size:,}"
    )
    without_embeddings = total - size.embedding_parameter_count(model)
    _section("Parameters", size.parameters_by_part(model) | {"total": total, "without embeddings": without_embeddings})
    flops = {"forward": size.forward_flops_per_token(model), "training": size.training_flops_per_token(model)}
    _section("FLOPs per token", flops)
    _section("Training budget", {"tokens": tokens, "tokens per parameter": round(tokens / total, 2)})
    _section(
        f"Tensor memory on {hardware.device} for a batch of {config.train.batch_size} x {shape.context}, in MiB",
        {
            f"training ({hardware.precision}, {at_once} at a time)": round(
                training_memory(config, hardware) / 2**20, 1
            ),
            "inference (fp32)": round(inference_memory(config, hardware) / 2**20, 1),
        },
    )


def _section(title: str, rows: dict[str, int] | dict[str, float]) -> None:
    say(f"\n{title}")
    for name, value in rows.items():
        say(f"  {name:<32}{value:>16,}")
