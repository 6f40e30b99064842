"""What is timed. Each function laps until the race ends it."""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch

from benchmarks.race import Turn
from lm.config.expand import expand
from lm.convert.architectures import as_llama
from lm.inference.generation import Sampling, generate_ids
from lm.model.init import fresh_model, weightless_model
from lm.model.lora import ALPHA
from lm.schema import Config, HardwareConfig
from lm.training.hardware import DTYPES, resolve_hardware, tune_process
from lm.training.job import Job, planned_corpus, training_batches
from lm.training.process import keep_freed_memory
from lm.training.starting_model import starting_model

STEPS_PER_LAP = {"cpu": 1, "cuda": 20}
DECODED_TOKENS = 200
PROMPT = list(range(3, 19))


def config_of(settings: str) -> Config:
    return expand(settings.split()).specs[0].config


def _forever(turn: Turn, work: float, lap: Callable[[], object], repeats: int = 1) -> None:
    turn.start()
    while True:
        for _ in range(repeats):
            lap()
        turn(work * repeats)


def ours(settings: str, turn: Turn, *, lightning: bool = True) -> None:
    """What `python -m lm.train` runs, with a row logged to disk and W&B in every lap; or the same steps, bare."""
    from lm.launch.planning.planner import Planner  # the other contestants' memory must not hold Lightning
    from lm.training.fit import fit
    from lm.training.hardware import Ranks
    from lm.training.recorder import Watcher

    steps = STEPS_PER_LAP[turn.device]

    class Laps(Watcher):
        def stepping(self, first_step: int) -> AbstractContextManager[object]:
            return nullcontext(turn.start())

        def stepped(self, step: int) -> None:
            if step % steps == 0:
                turn(steps * job.config.tokens_per_step)

    with tempfile.TemporaryDirectory() as root:
        quiet = f"train.steps=1000000 train.eval_every=1000000 train.save_minutes=1e6 train.log_every={steps}"
        job = Planner().job(expand([*f"{settings} {quiet}".split(), f"run.root={root}"]).specs[0])
        tune_process(torch.get_num_threads())
        if lightning:
            fit(job, Ranks(), Laps())
        else:
            _forever(turn, job.config.tokens_per_step, _bare_step(job), steps)


def _bare_step(job: Job) -> Callable[[], None]:
    from lm.training.measuring import rehearse_step
    from lm.training.module import TrainingModule, micro_batches

    device = job.hardware.device
    corpus = planned_corpus(job)
    module = TrainingModule(starting_model(job, corpus.tokenizer).to(device), job)
    batches = micro_batches(training_batches(job.config, corpus), job, rank=0, start=0)
    first = islice(batches, job.micro_batches_per_step)
    parts = [module.transfer_batch_to_device(part, module.model.device, 0) for part in first]
    return lambda: rehearse_step(module, parts)


def _qwen3(config: Config) -> Any:
    """transformers' equal of the llama family with qk-norm."""
    import transformers

    vocab_size = config.tokenizer.vocab_size
    settings, _ = as_llama(weightless_model(config.model, vocab_size))
    return transformers.Qwen3ForCausalLM(transformers.AutoConfig.for_model(**settings, vocab_size=vocab_size))


def theirs(settings: str, turn: Turn, *, tuned: bool) -> None:
    """A bare loop. Tuned: our precision, torch.compile and fused AdamW."""
    config = config_of(settings)
    precision = resolve_hardware(config.hardware).precision if tuned else "fp32"
    model = _qwen3(config).to(turn.device)
    shape = config.train.batch_size, config.model.context
    _bare_loop(model, torch.compile(model) if tuned else model, shape, precision, tuned, turn)


def their_adapters(settings: str, turn: Turn, *, keeps_memory: bool = False) -> None:
    """peft in a bare loop, with our rank, matrices, precision and fused AdamW. It may get our setting of malloc too."""
    import peft
    import transformers

    asked = dict(setting.split("=") for setting in settings.split())
    precision = resolve_hardware(HardwareConfig(asked["hardware"], precision=asked["hardware.precision"])).precision
    name = asked["train.init_from"].removeprefix("hf://")
    adapters = peft.LoraConfig(r=int(asked["train.lora"]), lora_alpha=ALPHA, target_modules="all-linear")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(model, adapters).to(turn.device).train()
    if keeps_memory:
        keep_freed_memory()
    shape = int(asked["train.batch_size"]), int(asked["model.context"])
    _bare_loop(model, model, shape, precision, True, turn)


def _bare_loop(model: Any, forward: Any, shape: tuple[int, int], precision: str, fused: bool, turn: Turn) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-3, (0.9, 0.95), weight_decay=0.1, fused=fused or None)

    def step() -> None:
        ids = torch.randint(model.config.vocab_size, shape, device=turn.device)
        with torch.autocast(turn.device, DTYPES[precision], enabled=precision != "fp32"):
            loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    _forever(turn, shape[0] * shape[1], step, STEPS_PER_LAP[turn.device])


def matmuls(precision: str, turn: Turn) -> None:
    size = 2048 if turn.device == "cpu" else 8192
    a, b, out = torch.randn(3, size, size, device=turn.device).to(DTYPES[precision])
    _forever(turn, 2 * size**3, lambda: torch.mm(a, b, out=out), repeats=4)


def our_decoding(settings: str, turn: Turn, *, compile: bool) -> None:
    config = config_of(settings)
    model = fresh_model(config.model, config.tokenizer.vocab_size, seed=0).to(turn.device).eval()
    sampling = Sampling(max_new_tokens=DECODED_TOKENS, temperature=0, compile=compile)
    _forever(turn, DECODED_TOKENS, lambda: generate_ids(model, [PROMPT], sampling))


def their_decoding(settings: str, turn: Turn) -> None:
    model = _qwen3(config_of(settings)).to(turn.device).eval()
    ids = torch.tensor([PROMPT], device=turn.device)
    options = {"max_new_tokens": DECODED_TOKENS, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    _forever(turn, DECODED_TOKENS, lambda: model.generate(ids, **options))
