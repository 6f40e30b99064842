"""The columns of metrics.jsonl, which are also the names in W&B."""

from collections.abc import Mapping

STEP = "step"
TOKENS = "tokens"
SECONDS = "train_seconds"
TRAIN_LOSS = "train/loss"  # with the z term, absent at a step whose targets are all masked
Z_TERM = "train/z_term"
EXTRA_LOSS = "train/extra_loss"  # only where an idea adds one
GRAD_NORM = "train/grad_norm"
LEARNING_RATE = "train/lr"
ADAMW_LEARNING_RATE = "train/adamw_lr"
TOKENS_PER_SECOND = "speed/tokens_per_second"
MFU = "speed/mfu"  # only on GPUs whose peak rate is known
PEAK_MEMORY = "speed/peak_memory_mib"

# On validation steps only.
VAL_LOSS = "val/loss"
VAL_PERPLEXITY = "val/perplexity"
VAL_BPB = "val/bpb"
MAX_ATTENTION_LOGIT = "val/max_attention_logit"
# Where loss.ignore_* masks tokens: the same scores, without those.
VAL_LOSS_TRAINED = "val/loss_trained"
VAL_BPB_TRAINED = "val/bpb_trained"


def source_bpb(source: int) -> str:
    """The column of one source's score, where the validation text has several."""
    return f"val/bpb_source_{source + 1}"


def is_lms(column: str) -> bool:
    """Whether it is named here. Any other column is a callback's."""
    return column.startswith(VAL_BPB) or column in globals().values()


def score(row: Mapping[str, float]) -> float:
    """The bits per byte that a run is judged by."""
    return row.get(VAL_BPB_TRAINED, row[VAL_BPB])
