"""What a model's samples copy and repeat, by the measures of `lm eval --replies`, on any text.

python -m benchmarks.samples RUN [RUN ...] [--full-mix]
"""

import argparse

import numpy as np

import lm
from lm.inference.evaluation import own_corpus
from lm.inference.generation import Sampling, repeated_share
from lm.inference.memorization import continue_all
from lm.inference.replies import Figure, Replies

SAMPLE_BYTES = 500
PROMPT_TOKENS = 32


def cell(values: list[float]) -> str:
    value, low, high, _ = Figure.of(values, [0])
    return f"{value:.1%} ({low:.1%} to {high:.1%})"


def measure(run: str, count: int, options: dict[str, float]) -> None:
    """Continue the validation text from evenly spaced places, through the ends of turns and documents."""
    model = lm.load(run)
    replies = Replies(model, own_corpus(model, run))
    val = replies.corpus.val
    starts = np.linspace(PROMPT_TOKENS, len(val) - Sampling.max_new_tokens, count).astype(int)
    prompts = [val[start - PROMPT_TOKENS : start].tolist() for start in starts]
    samples = continue_all(model, prompts, "Sampling", seed=0, stop_tokens=[], max_new_tokens=150, **options)
    real = [model.tokenizer.spell(val[start : start + Sampling.max_new_tokens].tolist()) for start in starts]
    for name, texts in (run, samples), ("its validation text", real):
        texts = [text[:SAMPLE_BYTES] for text in texts]
        print(f"| {name} | {cell(list(map(repeated_share, texts)))} | {cell(replies.copied_shares(texts))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--samples", type=int, default=160)
    parser.add_argument("--full-mix", action="store_true", help="sample from the mixture that is scored")
    args = parser.parse_args()
    print("| Text | Repeated | Copied |\n|---|---|---|")
    for run in args.runs:
        measure(run, args.samples, {"copying": 1, "phrase_penalty": 0} if args.full_mix else {})


if __name__ == "__main__":
    main()
