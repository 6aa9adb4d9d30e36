"""Runs a detector from another package, one GPU at a time. Whatever it raises only makes it blind."""

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gpuvigil.models.core.arrays import known
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.api import Detector, GpuWindow, Score
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.settings import Category, Runbook
from gpuvigil.schemas.base import first_problem
from gpuvigil.schemas.kinds import Action, KindName, Severity

MAX_TEXT = 500
MAX_NUMBERS = 32  # of evidence, and of state


class _Declaration(BaseModel):
    """The class attributes of a `Detector`, which pydantic does not check."""

    model_config = ConfigDict(from_attributes=True)

    kind: KindName
    needs: tuple[str, ...] = Field(min_length=1)
    runbook: Runbook
    category: Category
    severity: Severity
    action: Action
    initial_state: dict[str, float] = Field(max_length=MAX_NUMBERS)


class Plugin(NodeDetector[Detector]):
    fire_samples = 3

    def __init__(self, detector: type[Detector]) -> None:
        try:
            declared = _Declaration.model_validate(detector())
        except ValidationError as error:
            raise ValueError(first_problem(error)) from None
        self.settings, self.needs = detector, declared.needs
        self.columns = {name: Column(initial) for name, initial in declared.initial_state.items()}
        self._diagnosis = Diagnosis(
            declared.severity, declared.action, "", {}, category=declared.category, runbook=declared.runbook
        )

    @property
    def category(self) -> str:
        return self.settings.category

    def evaluate(self, window: Window, baselines: Baselines, state: GpuState, settings: Detector) -> Verdict:
        scores, columns = np.full(window.shape, np.nan), {name: state[name] for name in self.columns}
        diagnoses: dict[At, Diagnosis] = {}
        errors: dict[At, str] = {}
        for at, gpu in self._gpu_windows(window, state).items():
            try:
                score = settings.evaluate(gpu)
                changed = {name: float(gpu.state[name]) for name in columns}
                if gpu.state.keys() != changed.keys():
                    raise KeyError(f"{min(gpu.state.keys() - changed)} is not in initial_state")
                if score is not None:
                    diagnoses[at], scores[at] = self._diagnose(score), float(score.value)
            except (Exception, SystemExit) as error:
                errors[at] = describe(error)
            else:
                for name, value in changed.items():
                    columns[name][at] = value
        for name, values in columns.items():
            state[name] = values
        return Verdict(scores, diagnoses.__getitem__, (~known(scores), "has nothing to judge"), errors)

    def _diagnose(self, score: Score) -> Diagnosis:
        evidence = {_printable(name): float(value) for name, value in [*score.evidence.items()][:MAX_NUMBERS]}
        return self._diagnosis._replace(text=_printable(score.text), evidence=measured(**evidence))

    def _gpu_windows(self, window: Window, state: GpuState) -> dict[At, GpuWindow]:
        """Of the GPUs that have all the metrics that it needs."""
        needs, columns = self.settings.needs, {name: state[name] for name in self.columns}
        series = {name: window.series[name] for name in needs}
        gpus = {}
        for place, slot in np.argwhere(np.all([window.has(name) for name in needs], 0)).tolist():
            at, gpu = (place, slot), window.gpus[place][slot]
            gpus[at] = GpuWindow(
                node=window.nodes[place],
                index=gpu.index,
                uuid=gpu.uuid,
                model=gpu.model,
                jobs=tuple(gpu.jobs or ()),
                seconds=float(window.seconds[at]),
                samples={name: values[at][known(values[at])].tolist() for name, values in series.items()},
                peers=[],
                state={name: float(values[at]) for name, values in columns.items()},
            )
        for place, slot, other in np.argwhere(window.same_job).tolist():
            if (place, slot) in gpus and (place, other) in gpus:
                gpus[place, slot].peers.append(gpus[place, other])
        return gpus


def describe(error: BaseException) -> str:
    return _printable(f"raised {type(error).__name__}: {error}")


def _printable(text: str) -> str:
    """A lone surrogate could not be written to JSON."""
    return text[:MAX_TEXT].encode(errors="replace").decode()
