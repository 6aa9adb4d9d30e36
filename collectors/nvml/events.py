"""One GPU's NVML events, as the Xids that a record holds."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml as nvml

from gpuvigil.collectors.nvml.calls import RETRY_UNSUPPORTED_S, Handle
from gpuvigil.schemas.metrics import RECOVERY_ASKED

# Newer drivers report Xids 79 and 119 as an unavailable GPU, and Xid 154 as a change of recovery action.
XID, GPU_UNAVAILABLE, RECOVERY_ACTION = 0x8, 0x4000, 0x8000
MAX_EVENTS = 128
# The highest value of a recovery event's data that is taken for an action.
MAX_ACTION = 15


class Notice(NamedTuple):
    type: int
    data: int


class EventListener:
    """An event set is not thread-safe, so one thread makes all these calls.

    Each GPU has its own set, since a wait fails once any GPU of the set is lost.
    """

    def __init__(self) -> None:
        self.is_registered: bool | None = None  # None until it has been tried
        self.needs_reset = False
        self._event_set: Any = None
        self._retry_at = 0.0

    def register(self, handle: Handle) -> None:
        """This may fail under MIG, so it is tried again from time to time."""
        if self.is_registered or time.monotonic() < self._retry_at:
            return
        self.is_registered, self._retry_at = False, time.monotonic() + RETRY_UNSUPPORTED_S
        supported = XID
        with suppress(nvml.NVMLError):
            supported = nvml.nvmlDeviceGetSupportedEventTypes(handle)
        if not supported & XID:
            return
        # One type that is refused fails the whole call.
        for types in dict.fromkeys((supported & (XID | GPU_UNAVAILABLE | RECOVERY_ACTION), XID)):
            with suppress(nvml.NVMLError):
                self._event_set = self._event_set or nvml.nvmlEventSetCreate()
                nvml.nvmlDeviceRegisterEvents(handle, types, self._event_set)
                self.is_registered = True
                return

    def read(self) -> list[Notice]:
        notices: list[Notice] = []
        self.needs_reset = False
        try:
            while self.is_registered and len(notices) < MAX_EVENTS:
                event = nvml.nvmlEventSetWait(self._event_set, 0)
                notices.append(Notice(event.eventType, min(event.eventData, 2**31 - 1)))
        except nvml.NVMLError as error:
            # The wait ends in a timeout error when no event is left.
            self.needs_reset = error.value == nvml.NVML_ERROR_RESET_REQUIRED
        return notices


def as_xids(notices: list[Notice], recovery_action: float | None) -> list[dict[str, int]]:
    """`recovery_action` is what the GPU asks for now. An Xid that came as two types of event counts once."""
    codes = [data for kind, data in notices if kind == XID]
    codes += [data for kind, data in notices if kind == GPU_UNAVAILABLE and data and data not in codes]
    recoveries = [data for kind, data in notices if kind == RECOVERY_ACTION]
    if not recoveries:
        return [{"code": code} for code in codes]
    # NVML does not promise that the event's data is the action, so the GPU's own answer comes first.
    if recovery_action is None and 0 < recoveries[-1] <= MAX_ACTION:
        recovery_action = recoveries[-1]
    detail = {} if recovery_action is None else {"recovery_action": int(recovery_action)}
    return [*({"code": code} for code in codes if code != RECOVERY_ASKED), {"code": RECOVERY_ASKED, **detail}]
