"""The GPUs that a node is known to have. A GPU that stops reporting stays in the list."""

from dataclasses import dataclass

from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE, Event, EventType, Gpu, Readings, Telemetry

ABSENT = "absent"
WHOLE_NODE = ""
# Starts the key of a GPU that only the kernel log has named, by its address.
BY_ADDRESS = "@"

# A GPU's key is its UUID or, where the source gives none, its place. Its index may change at a reboot.
Gpus = dict[str, Gpu]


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
    return Subject(node=node, gpu=gpu.index, uuid=gpu.uuid, pci=gpu.pci) if gpu else Subject(node=node)


@state
class Inventory:
    # Replaced on every change and never edited, so that a closed window can keep the one it saw.
    gpus: Gpus = stored("gpus", factory=dict)
    reported: list[Gpu] = stored("reported", factory=list)
    # Where each known GPU stands in a record. None while records list just the known GPUs, in order.
    positions: list[int | None] | None = stored("positions", default=None)

    def __post_init__(self) -> None:
        self._take(self.gpus)

    def align(self, record: Telemetry, time: float) -> Sample:
        if record.gpus != self.reported:
            self._update(record.gpus)
        metrics = record.metrics
        if self.positions is not None:
            metrics = {
                name: [None if position is None else values[position] for position in self.positions]
                for name, values in metrics.items()
            }
        return Sample(time, self.gpus, metrics, record, self._all_answer and not record.driver_status)

    def key_of(self, subject: Subject) -> str | None:
        if subject.gpu is None:
            return BY_ADDRESS + subject.pci if subject.pci else WHOLE_NODE
        wanted = Gpu.model_construct(index=subject.gpu, uuid=subject.uuid, pci=subject.pci)
        return next((key for key, gpu in self.gpus.items() if _is_same(gpu, wanted)), None)

    def _take(self, gpus: Gpus) -> None:
        self.gpus, self._all_answer = gpus, not any(gpu.status for gpu in gpus.values())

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
        absent = {key: gpu.model_copy(update={"status": ABSENT}) for key, gpu in [*missing.items()][:room]}

        self._take(dict(sorted((present | absent).items(), key=lambda item: (item[1].index, item[0]))))
        self.reported = reported
        position = {gpu.index: place for place, gpu in enumerate(reported)}
        positions = [position[gpu.index] if key in present else None for key, gpu in self.gpus.items()]
        self.positions = None if positions == list(range(len(reported))) else positions


def _is_same(a: Gpu, b: Gpu) -> bool:
    return a.uuid == b.uuid if a.uuid and b.uuid else _same_place(a, b)


def _same_place(a: Gpu, b: Gpu) -> bool:
    return a.pci == b.pci if a.pci and b.pci else a.index == b.index


def _completed(gpu: Gpu, known: Gpu) -> Gpu:
    """A lost GPU no longer reports its identity or its jobs, so the last known ones are kept."""
    identity = {name: getattr(gpu, name) or getattr(known, name) for name in ("uuid", "pci", "model")}
    return gpu.model_copy(update=identity | {"jobs": gpu.jobs or (known.jobs if gpu.status else None)})
