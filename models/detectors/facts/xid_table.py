"""What each Xid means, and what to do about it."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuvigil.models.settings import XidOverride
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import FELL_OFF_THE_BUS, RECOVERY_ASKED

NVLINK_5_FAULTS = range(144, 151)


class Xid(NamedTuple):
    meaning: str
    kind: Kind | None = None  # None: it raises nothing, but is listed when another code does
    severity: Severity = Severity.INFO
    action: Action = Action.WATCH
    on_repeat: Action | None = None


def _application(meaning: str) -> Xid:
    return Xid(meaning, Kind.APP_FAULT, Severity.INFO, Action.RESTART_JOB, Action.CHECK_JOB)


def _fatal(meaning: str, action: Action = Action.RESET_GPU, on_repeat: Action = Action.INSPECT) -> Xid:
    return Xid(meaning, Kind.XID, Severity.CRITICAL, action, on_repeat)


def _warning(meaning: str, action: Action) -> Xid:
    return Xid(meaning, Kind.XID, Severity.WARNING, action, Action.INSPECT)


def _ticket(meaning: str, action: Action = Action.WATCH) -> Xid:
    return Xid(meaning, Kind.XID, Severity.INFO, action, Action.INSPECT)


XIDS: dict[int, Xid] = {
    8: _application("a channel stopped making progress"),
    11: _application("an invalid command stream"),
    13: _application("a kernel raised an exception"),
    25: _application("an invalid command stream"),
    31: _application("a bad memory address"),
    32: _application("a corrupt command buffer"),
    38: Xid("a fault in driver firmware"),
    43: Xid("a channel was stopped after a software fault"),
    44: Xid("a fault during a context switch"),
    45: Xid("clean-up after a killed job or an earlier fault"),
    46: _fatal("the GPU timed out"),
    48: _fatal("an uncorrectable memory error", on_repeat=Action.REPLACE),
    54: _fatal("auxiliary power is not connected", Action.INSPECT),
    61: _warning("a warning from an internal micro-controller", Action.INSPECT),
    62: _fatal("an internal micro-controller halted"),
    63: _ticket("a memory row will be remapped at the next reset", Action.RESET_GPU),
    64: _fatal("a memory row could not be remapped", Action.REPLACE, Action.REPLACE),
    68: _application("an exception in the video decoder"),
    69: _application("illegal use of an engine class"),
    74: _fatal("an NVLink fault", on_repeat=Action.REPLACE),
    FELL_OFF_THE_BUS: _fatal("a GPU fell off the bus", Action.REBOOT),  # gpu_lost, if the GPU is known
    92: _ticket("many corrected memory errors"),
    93: Xid("the InfoROM passed its wear limit"),
    94: _warning("a memory error, contained to one program", Action.RESTART_JOB),
    95: _fatal("a memory error that could not be contained", on_repeat=Action.REPLACE),
    109: Xid("a context switch timed out", Kind.APP_FAULT, Severity.INFO, Action.RESTART_JOB, Action.RESET_GPU),
    110: _fatal("a security fault"),
    119: _fatal("the GPU's firmware processor timed out", on_repeat=Action.REBOOT),
    120: _fatal("the GPU's firmware processor crashed", on_repeat=Action.REBOOT),
    121: Xid("a corrected error on the link to the CPU"),
    136: _fatal("link training failed"),
    137: Xid("an NVLink privilege violation"),
    140: _fatal("a memory error that the driver could not handle", on_repeat=Action.REPLACE),
    143: _fatal("the GPU failed to initialise", on_repeat=Action.REPLACE),
    **dict.fromkeys(NVLINK_5_FAULTS, _warning("an NVLink 5 fault; the kernel log says if it is fatal", Action.INSPECT)),
    151: _fatal("key rotation failed", Action.REBOOT),
    RECOVERY_ASKED: _warning("the driver asks for a recovery action, which the kernel log names", Action.RESET_GPU),
    155: _fatal("an NVLink software fault"),
    156: _fatal("a resource was retired"),
    157: _ticket("a resource could not be retired"),
    158: _fatal("a fatal timeout"),
    161: _ticket("a resource could not be retired"),
    171: Xid("detail on an uncorrectable memory error"),
    172: Xid("detail on an uncorrectable memory error"),
}

UNKNOWN = _warning("a code that gpuvigil does not know; see NVIDIA's Xid catalogue", Action.INSPECT)

# By NVML's code for the recovery action.
_RECOVERIES = {
    0: Xid("the driver needs no more recovery"),
    1: _fatal("the driver asks for a GPU reset"),
    2: _fatal("the driver asks for a reboot", Action.REBOOT),
    3: _warning("the driver asks that traffic between GPUs be stopped", Action.RESTART_JOB),
    4: _warning("the driver asks for a GPU reset once its work has ended", Action.RESET_GPU),
    6: _fatal("the driver asks for a bus reset"),
    7: _fatal("the driver asks for a reboot of the whole system", Action.REBOOT),
}


class XidTable(NamedTuple):
    overrides: Mapping[int, XidOverride]

    def look_up(self, code: int, detail: int | None) -> Xid:
        """`detail` is the recovery action or the fatal flag. An operator's override takes precedence over it."""
        xid = XIDS.get(code, UNKNOWN)
        if code in self.overrides and (overridden := _overridden(xid, self.overrides[code])) != xid:
            return overridden
        if detail is not None and code in NVLINK_5_FAULTS:
            return _fatal("a fatal NVLink 5 fault") if detail else _ticket("an NVLink 5 fault that is not fatal")
        return _RECOVERIES.get(detail, xid) if detail is not None and code == RECOVERY_ASKED else xid


def _overridden(xid: Xid, override: XidOverride) -> Xid:
    if override.kind == "ignore":
        return xid._replace(kind=None)
    kind = Kind(override.kind) if override.kind else xid.kind or Kind.XID
    return xid._replace(kind=kind, **override.model_dump(exclude={"kind"}, exclude_none=True))
