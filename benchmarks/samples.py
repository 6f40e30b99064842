"""How much of a model's samples is copied from its training text, and how much repeats the sample itself.

python -m benchmarks.samples RUN [RUN ...]
"""

import argparse
import re
import statistics
from collections.abc import Sequence

import lm
from lm.inference.evaluation import own_corpus
from lm.inference.generation import Sampling, generate_ids

COPIED_BYTES = 40
REPEATED_BYTES = 24
LOOP = re.compile(rb"(.{6,}?)\1\1", re.DOTALL)  # the same words three times in a row
SAMPLE_BYTES = 1000
PROMPT_TOKENS = 32


def stretches(text: bytes, size: int) -> list[bytes]:
    return [text[start : start + size] for start in range(len(text) - size + 1)]


def row(name: str, texts: Sequence[bytes], training: bytes) -> str:
    """Each figure is the mean share of a text's stretches, with its standard error."""
    texts = [text[:SAMPLE_BYTES] for text in texts]
    wanted = {stretch for text in texts for stretch in stretches(text, COPIED_BYTES)}
    known = wanted.intersection(training[start : start + COPIED_BYTES] for start in range(len(training)))
    copied = [statistics.fmean(part in known for part in stretches(text, COPIED_BYTES)) for text in texts]
    repeated = [1 - len(set(parts)) / len(parts) for parts in (stretches(text, REPEATED_BYTES) for text in texts)]
    cells = [f"{statistics.fmean(s):.2%} ± {statistics.stdev(s) / len(s) ** 0.5:.2%}" for s in (copied, repeated)]
    loops = sum(bool(LOOP.search(text)) for text in texts)
    return f"| {name} | {' | '.join(cells)} | {loops} of {len(texts)} |"


def measure(run: str, count: int) -> None:
    model = lm.load(run)
    corpus = own_corpus(model, run)
    pieces = [model.tokenizer.token_bytes(id) for id in range(model.tokenizer.vocab_size)]

    def spelt(ids: Sequence[int]) -> bytes:
        return b"".join(pieces[id] for id in ids)

    length = SAMPLE_BYTES // 3
    starts = [(len(corpus.val) - length - PROMPT_TOKENS) * number // count for number in range(count)]
    prompts = [corpus.val[start : start + PROMPT_TOKENS].tolist() for start in starts]
    samples = generate_ids(model.model, prompts, Sampling(max_new_tokens=length, seed=0))
    real = [corpus.val[start + PROMPT_TOKENS :][:length].tolist() for start in starts]
    training = spelt(corpus.train.tolist())
    print(row(run, list(map(spelt, samples)), training))
    print(row("its validation text", list(map(spelt, real)), training))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--samples", type=int, default=60)
    args = parser.parse_args()
    print("| Text | Copied | Repeated | Loops |\n|---|---|---|---|")
    for run in args.runs:
        measure(run, args.samples)


if __name__ == "__main__":
    main()
