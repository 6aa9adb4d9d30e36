"""The GPUs that a node is known to have. A GPU that stops reporting stays in the list."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE, Event, EventType, Gpu, Readings, Telemetry

ABSENT = "absent"
WHOLE_NODE = ""
# Starts the key of a GPU that only the kernel log has named, by its address.
BY_ADDRESS = "@"

# A GPU's key is its UUID or, where the source gives none, its place. Its index may change at a reboot.
Gpus = dict[str, Gpu]
# By GPU key, the jobs that last left it, and when the first record without them came.
FormerJobs = dict[str, tuple[list[str], float]]

# The kernel may log a fault a little after the job that it killed has gone.
JOB_REMEMBERED_S = 60.0


@dataclass(slots=True)
class Sample:
    """A telemetry record with one value for every known GPU, in the inventory's order."""

    time: float
    gpus: Gpus
    metrics: Readings
    record: Telemetry
    all_answer: bool = False  # true if the driver and every known GPU answered
    has_readings: bool = True  # false if only its events count
    is_overdue: bool = False  # it is the last sample of a node that has sent nothing for too long
    former_jobs: FormerJobs = field(default_factory=dict)

    def jobs_on(self, key: str) -> list[str]:
        """Those that a fault since the last record may have struck. One that it killed is gone by now."""
        if key == WHOLE_NODE:
            return sorted({job for each in self.gpus for job in self.jobs_on(each)})
        present = (self.gpus[key].jobs if key in self.gpus else None) or []
        former, left_at = self.former_jobs.get(key, ([], 0.0))
        return former if former and self.time - left_at <= (0 if present else JOB_REMEMBERED_S) else present

    def key_of(self, event: Event) -> str:
        if event.gpu is None and event.pci:
            names = {event.pci, event.uuid} - {None}
            matches = (key for key, gpu in self.gpus.items() if gpu.pci in names or gpu.uuid in names)
            return next(matches, BY_ADDRESS + event.pci)
        indexed = [key for key, gpu in self.gpus.items() if gpu.index == event.gpu]
        return min(indexed, key=lambda key: self.gpus[key].status == ABSENT, default=WHOLE_NODE)

    def subject(self, key: str) -> Subject:
        if not key.startswith(BY_ADDRESS):
            return subject_of(self.record.node, self.gpus.get(key))
        pci = key.removeprefix(BY_ADDRESS)
        uuid = next((event.uuid for event in self.record.events if event.pci == pci), None)
        return Subject(node=self.record.node, pci=pci, uuid=uuid)

    def current_key(self, key: str) -> str:
        """A GPU that was known only by its PCI address has a key of its own once it reports."""
        if not key.startswith(BY_ADDRESS):
            return key
        return next((own for own, gpu in self.gpus.items() if gpu.pci == key.removeprefix(BY_ADDRESS)), key)

    def still_has(self, key: str) -> bool:
        if key.startswith(BY_ADDRESS):
            return self.current_key(key) == key
        return key == WHOLE_NODE or key in self.gpus

    def has_reloaded_driver_since(self, time: float) -> bool:
        record = self.record
        # The uptime is used because the node's clock may differ from the sample's.
        if (
            self.has_readings
            and record.booted_at
            and (record.time - record.booted_at).total_seconds() < self.time - time
        ):
            return True
        is_current = self.has_readings or record.time.timestamp() >= time
        return is_current and any(event.type == EventType.DRIVER_LOADED for event in record.events)


def subject_of(node: str, gpu: Gpu | None) -> Subject:
    if not gpu:
        return Subject(node=node)
    return Subject(node=node, gpu=None if gpu.displaced else gpu.index, uuid=gpu.uuid, pci=gpu.pci)


@state
class Inventory:
    # Replaced on every change and never edited, so that a closed window can keep the one it saw.
    gpus: Gpus = stored("gpus", factory=dict)
    reported: list[Gpu] = stored("reported", factory=list)
    # Where each known GPU stands in a record. None while records list just the known GPUs, in order.
    positions: list[int | None] | None = stored("positions", default=None)
    former_jobs: FormerJobs = stored("former_jobs", factory=dict)

    def __post_init__(self) -> None:
        self._take(self.gpus)

    def align(self, record: Telemetry, time: float) -> Sample:
        if record.gpus != self.reported:
            before = self.gpus
            self._update(record.gpus)
            self._note_jobs_that_left(before, time)
        metrics = record.metrics
        if self.positions is not None:
            metrics = {
                name: [None if position is None else values[position] for position in self.positions]
                for name, values in metrics.items()
            }
        return Sample(
            time,
            self.gpus,
            metrics,
            record,
            self._all_answer and not record.driver_status,
            former_jobs=self.former_jobs,
        )

    def is_of_another_machine(self, reported: Sequence[Gpu]) -> bool:
        """A machine is known by its GPUs. Where they have no UUIDs, only another model gives it away."""
        if not (reported and self.gpus) or reported == self.reported:
            return False
        theirs, ours = ({gpu.uuid or None for gpu in gpus} for gpus in (reported, self.gpus.values()))
        if theirs == {None} or ours == {None}:
            theirs, ours = ({gpu.model or None for gpu in gpus} for gpus in (reported, self.gpus.values()))
        theirs, ours = theirs - {None}, ours - {None}
        return bool(theirs and ours) and theirs.isdisjoint(ours)

    def key_of(self, subject: Subject) -> str | None:
        if subject.gpu is None:
            displaced = (key for key, gpu in self.gpus.items() if subject_of(subject.node, gpu) == subject)
            return next(displaced, BY_ADDRESS + subject.pci if subject.pci else WHOLE_NODE)
        wanted = Gpu.model_construct(index=subject.gpu, uuid=subject.uuid, pci=subject.pci)
        return next((key for key, gpu in self.gpus.items() if _is_same(gpu, wanted)), None)

    def _take(self, gpus: Gpus) -> None:
        self.gpus, self._all_answer = gpus, not any(gpu.status for gpu in gpus.values())

    def _note_jobs_that_left(self, before: Gpus, time: float) -> None:
        self.former_jobs = {key: each for key, each in self.former_jobs.items() if key in self.gpus} | {
            key: (gpu.jobs, time)
            for key, gpu in before.items()
            if gpu.jobs and key in self.gpus and not set(gpu.jobs).issubset(self.gpus[key].jobs or ())
        }

    def _update(self, reported: list[Gpu]) -> None:
        missing = dict(self.gpus)
        present: Gpus = {}
        # A UUID is the surer match, so GPUs that have one are matched first.
        for gpu in sorted(reported, key=lambda gpu: gpu.uuid is None):
            key = next((key for key, known in missing.items() if _is_same(gpu, known)), None)
            if key:
                present[key] = _completed(gpu, missing.pop(key))
        matched = {gpu.index for gpu in present.values()}
        for newcomer in (gpu for gpu in reported if gpu.index not in matched):
            missing = {key: known for key, known in missing.items() if not _same_place(newcomer, known)}
            key = newcomer.uuid or newcomer.pci or f"#{newcomer.index}"
            while key in present or key in missing:
                key += "+"
            present[key] = newcomer
        room = MAX_GPUS_PER_NODE - len(present)
        absent = _as_absent(dict([*missing.items()][:room]), {gpu.index for gpu in reported})

        self._take(dict(sorted((present | absent).items(), key=lambda item: (item[1].index, item[0]))))
        self.reported = reported
        position = {gpu.index: place for place, gpu in enumerate(reported)}
        positions = [position[gpu.index] if key in present else None for key, gpu in self.gpus.items()]
        self.positions = None if positions == list(range(len(reported))) else positions


def _as_absent(missing: Gpus, taken: set[int]) -> Gpus:
    """The driver numbers the GPUs that it finds, so after a reboot another may have a lost one's index."""
    used = taken | {gpu.index for gpu in missing.values()}
    spares = (index for index in count() if index not in used)
    return {
        key: gpu.model_copy(
            update={"status": ABSENT} | ({"index": next(spares), "displaced": True} if gpu.index in taken else {})
        )
        for key, gpu in missing.items()
    }


def _is_same(a: Gpu, b: Gpu) -> bool:
    return a.uuid == b.uuid if a.uuid and b.uuid else _same_place(a, b)


def _same_place(a: Gpu, b: Gpu) -> bool:
    return a.pci == b.pci if a.pci and b.pci else a.index == b.index


def _completed(gpu: Gpu, known: Gpu) -> Gpu:
    """A lost GPU no longer reports its identity or its jobs, so the last known ones are kept."""
    identity = {
        name: getattr(gpu, name) or getattr(known, name) for name in ("uuid", "pci", "model", "serial", "vbios")
    }
    return gpu.model_copy(update=identity | {"jobs": gpu.jobs or (known.jobs if gpu.status else None)})
