"""What each Xid means, and what to do about it."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuvigil.models.settings import XidOverride
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import FELL_OFF_THE_BUS, RECOVERY_ASKED

NVLINK_5_FAULTS = range(144, 151)

_MATCH_VGPU_DRIVERS = "Check that the guest's driver and the host's vGPU manager are compatible, and update the older."
_CHECK_UNIFIED_MEMORY = (
    "Look in the kernel log for other Xids or nvidia-uvm errors at that time, and follow those. "
    "If there are none, send the output of nvidia-bug-report.sh to the vendor."
)
_RECOVER_IMEX = (
    "Recover the IMEX domain; the GPU needs no reset. Stop the jobs that share memory across its nodes, "
    "restart nvidia-imex on them, and check with nvidia-imex-ctl -N that every node is connected."
)


class Xid(NamedTuple):
    meaning: str
    kind: Kind | None = None  # None: it raises nothing, but is listed when another code does
    severity: Severity = Severity.INFO
    action: Action = Action.WATCH
    on_repeat: Action | None = None
    escalates_to: Severity = Severity.CRITICAL  # the most that repeats alone can make it
    runbook: str | None = None  # if the usual one for its action does not fit


def _application(meaning: str) -> Xid:
    return Xid(meaning, Kind.APP_FAULT, Severity.INFO, Action.RESTART_JOB, Action.CHECK_JOB)


def _fatal(meaning: str, action: Action = Action.RESET_GPU, on_repeat: Action = Action.INSPECT) -> Xid:
    return Xid(meaning, Kind.XID, Severity.CRITICAL, action, on_repeat)


def _warning(meaning: str, action: Action) -> Xid:
    return Xid(meaning, Kind.XID, Severity.WARNING, action, Action.INSPECT)


def _never_pages(meaning: str, action: Action, runbook: str | None = None) -> Xid:
    return Xid(meaning, Kind.XID, Severity.WARNING, action, escalates_to=Severity.WARNING, runbook=runbook)


def _notice(meaning: str) -> Xid:
    return Xid(meaning, Kind.XID, escalates_to=Severity.INFO)


def _ticket(meaning: str, action: Action = Action.WATCH) -> Xid:
    return Xid(meaning, Kind.XID, Severity.INFO, action, Action.INSPECT)


_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_VIDEO_DECODERS = (68, 83, 84, 88, 89, 96, 97, 98)
_JPEG_DECODERS = (82, *range(99, 106))
_OPTICAL_FLOW_ENGINES = (86, 139)

_IN_USE: dict[int, Xid] = {
    8: _application("a channel stopped making progress"),
    11: _application("an invalid command stream"),
    13: _application("a kernel raised an exception"),
    14: Xid("an error that was raised as a test"),
    25: _application("an invalid command stream"),
    31: _application("a bad memory address"),
    32: _application("a corrupt command buffer"),
    37: Xid("driver firmware was asked for something that it lacks"),
    38: Xid("a fault in driver firmware"),
    43: Xid("a channel was stopped after a software fault"),
    44: Xid("a fault during a context switch"),
    45: Xid("clean-up after a killed job or an earlier fault"),
    46: _fatal("the GPU timed out"),
    48: _fatal("an uncorrectable memory error", on_repeat=Action.REPLACE),
    54: _fatal("auxiliary power is not connected", Action.INSPECT),
    60: _application("an exception in the video or security processor"),
    61: _never_pages("a warning from an internal micro-controller", Action.INSPECT),
    62: _fatal("an internal micro-controller halted"),
    63: _ticket("a memory row will be remapped at the next reset", Action.RESET_GPU),
    64: _fatal("a memory row could not be remapped", Action.REPLACE, Action.REPLACE),
    66: Xid("the driver touched a register that it may not"),
    67: Xid("an access by the driver failed a check"),
    69: _application("illegal use of an engine class"),
    74: _fatal("an NVLink fault", on_repeat=Action.REPLACE),
    78: _never_pages("a vGPU could not start", Action.INSPECT, _MATCH_VGPU_DRIVERS),
    FELL_OFF_THE_BUS: _fatal("a GPU fell off the bus", Action.REBOOT),  # gpu_lost, if the GPU is known
    80: _application("commands were damaged on their way to the GPU"),
    92: _ticket("many corrected memory errors"),
    93: Xid("the InfoROM passed its wear limit"),
    94: _warning("a memory error, contained to one program", Action.RESTART_JOB),
    95: _fatal("a memory error that could not be contained", on_repeat=Action.REPLACE),
    106: Xid("a test message from the management interface"),
    107: Xid("a test message from the management interface"),
    108: Xid("an address sent over NVLink could not be translated"),
    109: _never_pages("a context switch timed out", Action.RESET_GPU),
    110: _fatal("a security fault"),
    119: _fatal("the GPU's firmware processor timed out", on_repeat=Action.REBOOT),
    120: _fatal("the GPU's firmware processor crashed", on_repeat=Action.REBOOT),
    121: Xid("a corrected error on the link to the CPU"),
    136: _fatal("link training failed"),
    137: Xid("an NVLink privilege violation"),
    140: _fatal("a memory error that the driver could not handle", on_repeat=Action.REPLACE),
    141: Xid("an error on CUDA's fast path"),
    142: _never_pages("a fault in the video encoder", Action.INSPECT),
    143: _fatal("the GPU failed to initialise", on_repeat=Action.REPLACE),
    **dict.fromkeys(NVLINK_5_FAULTS, _warning("an NVLink 5 fault; the kernel log says if it is fatal", Action.INSPECT)),
    151: _fatal("key rotation failed", Action.REBOOT),
    152: Xid("a bad address in the deep learning accelerator"),
    153: Xid("the deep learning accelerator timed out"),
    RECOVERY_ASKED: _warning("the driver asks for a recovery action, which the kernel log names", Action.RESET_GPU),
    155: _fatal("an NVLink software fault"),
    156: _fatal("a resource was retired"),
    157: _ticket("a resource could not be retired"),
    158: _fatal("a fatal timeout"),
    159: _never_pages("a failed request on the coherent link to the CPU", Action.INSPECT, _CHECK_UNIFIED_MEMORY),
    160: Xid("a memory channel will be taken out of use"),
    161: _ticket("a resource could not be retired"),
    162: Xid("power smoothing is on again"),
    163: Xid("power smoothing was switched off"),
    164: _notice("the power smoothing circuit is nearly worn out"),
    165: _notice("the power smoothing circuit is worn out"),
    166: _never_pages("confidential traffic reached an NVLink before its encryption was set up", Action.INSPECT),
    167: _fatal("a fatal PCIe timeout"),
    168: _never_pages("errors in a protected region leave the GPU with less memory", Action.INSPECT),
    169: _fatal("the security micro-controller halted"),
    170: _never_pages("an NVLink fault under confidential computing", Action.INSPECT),
    # These two follow Xid 48, which then leads. They come alone from DCGM's gauge, which keeps only the last code.
    171: _never_pages("an uncorrectable error in DRAM", Action.RESET_GPU),
    172: _never_pages("an uncorrectable error in SRAM", Action.RESET_GPU),
    173: _fatal("the link to the CPU failed"),
    **dict.fromkeys(_COPY_ENGINES, _application("an exception in a copy engine")),
    **dict.fromkeys(_VIDEO_DECODERS, _application("an exception in the video decoder")),
    **dict.fromkeys(_JPEG_DECODERS, _application("an exception in the JPEG decoder")),
    **dict.fromkeys(_OPTICAL_FLOW_ENGINES, _application("an exception in the optical flow engine")),
}
# Old drivers may still log these.
_UNUSED = _ticket("a code that NVIDIA's catalogue marks as unused")

XIDS = dict.fromkeys(range(1, max(_IN_USE)), _UNUSED) | _IN_USE
UNKNOWN = _never_pages("a code that gpuvigil does not know; see NVIDIA's Xid catalogue", Action.INSPECT)

# By NVML's code for the recovery action.
_RECOVERIES = {
    0: Xid("the driver needs no more recovery"),
    1: _fatal("the driver asks for a GPU reset"),
    2: _fatal("the driver asks for a reboot", Action.REBOOT),
    3: _warning("the driver asks that traffic between GPUs be stopped", Action.RESTART_JOB),
    4: _warning("the driver asks for a GPU reset once its work has ended", Action.RESET_GPU),
    5: _never_pages("the driver asks that its IMEX domain be recovered", Action.INSPECT, _RECOVER_IMEX),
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
    if override.action not in (None, xid.action):
        xid = xid._replace(runbook=None)
    return xid._replace(kind=kind, **override.model_dump(exclude={"kind"}, exclude_none=True))
