"""Turning a sweep's cells into jobs. Whatever is wrong with any of them comes out here, before one starts."""

from collections import Counter
from dataclasses import dataclass, replace

from lm.config.request import Cell, Request
from lm.config.schema import Config
from lm.data.corpus import Corpus
from lm.errors import UserError
from lm.runs.identity import INCIDENTAL
from lm.runs.sweep_record import PlannedJob, SweepRecord
from lm.training.hardware import Hardware, MissingDeviceError, assumed_hardware, resolve_hardware
from lm.training.job import Job, Origin, load_corpus, plan_job


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    corpora: dict[str, Corpus]  # by fingerprint
    record: SweepRecord

    @property
    def skipped(self) -> list[PlannedJob]:
        return [job for job in self.record.jobs if job.skipped]


def make_plan(request: Request, command: str, on_cluster: bool) -> Plan:
    corpora: dict[str, Corpus] = {}
    jobs, planned = [], []
    uses: Counter[str] = Counter()
    for cell in request.cells:
        try:
            config, hardware = _place(cell, on_cluster)
        except MissingDeviceError as error:
            planned.append(PlannedJob(cell.levels, cell.config.seed, None, str(error)))
            continue
        source = repr((config.data, config.tokenizer, config.train.init_from))
        if source not in corpora:
            corpora[source] = load_corpus(config)
        origin = Origin(command, cell.choices, cell.levels)
        salt = {key: value for key, value in cell.varied.items() if key.startswith(INCIDENTAL)}
        job = plan_job(config, hardware, corpora[source], origin, salt)
        uses[job.id] += 1
        if uses[job.id] > 1:
            job = plan_job(config, hardware, corpora[source], origin, [salt, cell.levels])
        jobs.append(job)
        planned.append(PlannedJob(cell.levels, config.seed, job.folder.path.name, None))
    if not jobs:
        raise UserError(f"No job can run here. {planned[0].skipped}")
    record = SweepRecord(command, request.axes, request.tuned, planned)
    return Plan(jobs, {corpus.fingerprint: corpus for corpus in corpora.values()}, record)


def _place(cell: Cell, on_cluster: bool) -> tuple[Config, Hardware]:
    config = cell.config
    if on_cluster:
        hardware = assumed_hardware(config.hardware)
        return replace(config, hardware=replace(config.hardware, precision=hardware.precision)), hardware
    if config.hardware.nodes > 1:
        raise UserError(f"A sweep with hardware.nodes={config.hardware.nodes} needs hydra/launcher=submitit_slurm.")
    return config, resolve_hardware(config.hardware)
