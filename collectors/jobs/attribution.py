"""Finds the jobs and users of each GPU."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from pydantic import ValidationError

from gpuvigil.collectors.jobs.kubernetes import pod_allocations
from gpuvigil.collectors.jobs.owners import Allocation, Owners
from gpuvigil.collectors.jobs.slurm import Slurm
from gpuvigil.collectors.jobs.step_listener import Report
from gpuvigil.collectors.nvml.source import Nvml
from gpuvigil.collectors.settings import CollectorSettings
from gpuvigil.collectors.source import SlowSource
from gpuvigil.schemas.surroundings import Job, MigInstance, Process, Rank, Steps
from gpuvigil.schemas.telemetry import MAX_DETAILS, MAX_JOBS_PER_GPU, Gpu

PROCESSES_S = 10.0
ALLOCATIONS_S = 60.0


class Attribution:
    def __init__(self, nvml: Nvml, settings: CollectorSettings) -> None:
        self._nvml = nvml
        self._owners = Owners(settings.host_root)
        self._users: dict[str, str] = {}
        self._runs: dict[str, str] = {}
        self._jobs_on: dict[int, list[str]] = {}
        self._reporters: dict[int, tuple[str, list[int]]] = {}  # by process id, its job and GPUs
        self.processes = SlowSource(
            "processes", self._read_processes, settings.period(PROCESSES_S), is_on=settings.reads("processes")
        )
        reads: dict[str, Callable[[], list[Allocation]]] = {
            "slurm": partial(self._ask_slurm, Slurm()),
            "kubernetes": lambda: pod_allocations(settings.host_root, self._by_uuid(), self._running()),
        }
        period_s = settings.period(ALLOCATIONS_S)
        self.schedulers = [SlowSource(name, read, period_s, is_on=settings.reads(name)) for name, read in reads.items()]

    def poll(self) -> dict[str, Any]:
        """The record's fields for processes, instances and jobs. Empty if no source has a new reading."""
        readings = [self.processes.poll(), *(source.poll() for source in self.schedulers)]
        if all(reading is None for reading in readings):
            return {}
        running = self._running()
        jobs_on, users = {gpu: set(jobs) for gpu, jobs in running.items()}, dict(self._users)
        for job, user, gpus in chain.from_iterable(source.latest or () for source in self.schedulers):
            users |= {job: user} if user else {}
            # A GPU's running processes are more reliable and more recent than the scheduler's allocation.
            for gpu in gpus.difference(running):
                jobs_on.setdefault(gpu, set()).add(job)
        self._jobs_on = {gpu: sorted(jobs)[:MAX_JOBS_PER_GPU] for gpu, jobs in jobs_on.items()}
        names = sorted({*chain.from_iterable(jobs_on.values())})
        self._runs = {job: self._runs[job] for job in names if job in self._runs}
        return {
            "processes": self.processes.latest,
            "instances": list(self._instances()) or None,
            "jobs": [Job(id=job, user=users.get(job), run=self._runs.get(job)) for job in names[:MAX_DETAILS]] or None,
        }

    def with_jobs(self, gpus: Iterable[Gpu]) -> list[Gpu]:
        jobs_on = self._jobs_on
        return [gpu.model_copy(update={"jobs": jobs_on[gpu.index]}) if gpu.index in jobs_on else gpu for gpu in gpus]

    def steps(self, reports: Sequence[Report]) -> list[Steps | Rank]:
        found: list[Steps | Rank] = []
        known, self._reporters = self._reporters, {} if len(self._reporters) > MAX_DETAILS else self._reporters
        entries = [*_gpu_entries(self._nvml.processes)]
        job_of = {process.pid: process.job for process in self.processes.latest or ()}
        for pid, payload in reports:
            gpus = sorted({gpu for gpu, entry in entries if entry["pid"] == pid})
            # A process that says that it has ended may be gone by now.
            job, gpus = self._reporters[pid] = (
                known[pid]
                if isinstance(payload, Rank) and pid in known
                else (job_of.get(pid) or self._owners.job_of(pid) or payload.run or f"pid-{pid}", gpus)
            )
            if payload.run and len(self._runs) < MAX_DETAILS:
                self._runs[job] = payload.run
            kind = Rank if isinstance(payload, Rank) else Steps
            found.append(kind(**payload.model_dump(exclude={"last_at"}) | {"job": job, "gpus": gpus}))
        return found

    def _instances(self) -> Iterator[MigInstance]:
        for gpu, entry in _gpu_entries(self._nvml.instances):
            # A driver's marker for "no value" must not stop the collector.
            with suppress(ValidationError):
                yield MigInstance(gpu=gpu, **entry)

    def _read_processes(self) -> list[Process]:
        entries = _gpu_entries(self._nvml.processes)
        owners = {pid: self._owners.of(pid) for pid in {entry["pid"] for _, entry in entries}}
        self._users = {owner.job: owner.user for owner in owners.values() if owner.job and owner.user}
        return [
            Process(gpu=gpu, name=owners[entry["pid"]].command, job=owners[entry["pid"]].job, **entry)
            for gpu, entry in entries
        ]

    def _ask_slurm(self, slurm: Slurm) -> list[Allocation]:
        return slurm.allocations(self._running())

    def _running(self) -> dict[int, list[str]]:
        running: dict[int, list[str]] = {}
        for process in self.processes.latest or ():
            if process.job:
                running.setdefault(process.gpu, []).append(process.job)
        return running

    def _by_uuid(self) -> dict[str, int]:
        of_instances = {entry["uuid"]: gpu for gpu, entry in _gpu_entries(self._nvml.instances)}
        return of_instances | {gpu.uuid: gpu.index for gpu in list(self._nvml.known.values()) if gpu.uuid}


def _gpu_entries(by_gpu: dict[int, list[dict[str, Any]]]) -> list[tuple[int, dict[str, Any]]]:
    # The dict is copied first, since the sampling thread keeps changing it.
    return list(islice(((gpu, entry) for gpu, entries in by_gpu.copy().items() for entry in entries), MAX_DETAILS))
