"""Reports a training loop's steps to the collector. It needs only the standard library."""

import json
import math
import os
import socket
import time
from contextlib import suppress
from numbers import Real

SEND_EVERY_S = 2.0
MAX_STEPS = 4096

_RUN_IDS = ("MLFLOW_RUN_ID", "WANDB_RUN_ID")
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def report_step(
    seconds: float | None = None,
    *,
    samples: float | None = None,
    tokens: float | None = None,
    loss: float | None = None,
    collective_s: float | None = None,
) -> None:
    """Tells this node's collector that a training step is done. Never blocks, and never raises.

    `seconds` is the step's duration, by default the time since the last call. `samples` and `tokens` are
    what this process got through, and `collective_s` is the part of the step that it spent in collectives.
    Pass plain numbers: a tensor is ignored, since reading it would wait for the GPU.
    """
    with suppress(Exception):
        _reporter.add(_number(seconds), *map(_number, (samples, tokens, loss, collective_s)))


class _Reporter:
    def __init__(self) -> None:
        self._called_at: float | None = None
        self._sent_at = -SEND_EVERY_S
        self._reset()

    def add(self, seconds: float | None, *details: float | None) -> None:
        now = time.monotonic()
        seconds = seconds or (self._called_at and now - self._called_at)
        self._called_at = now
        if not seconds or seconds < 0:
            return
        self._steps.append((seconds, *details))
        if now - self._sent_at >= SEND_EVERY_S:
            self._sent_at = now
            self._send()
        del self._steps[:-MAX_STEPS]

    def _reset(self) -> None:
        self._steps: list[tuple[float | None, ...]] = []

    def _send(self) -> None:
        address = os.environ.get("GPUVIGIL_STEP_SOCKET") or "@gpuvigil"
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.setblocking(False)
                sender.sendto(self._report(), "\0" + address[1:] if address.startswith("@") else address)
        except BlockingIOError:
            return  # the collector is behind, so these steps are sent with the next report
        except Exception:
            pass  # there is no collector
        self._reset()

    def _report(self) -> bytes:
        seconds, samples, tokens, losses, collectives = (
            [value for value in column if value is not None] for column in zip(*self._steps, strict=True)
        )
        rank = _from_environment(_RANKS) or ""
        report = {
            "version": 1,
            "run": _from_environment(_RUN_IDS),
            "rank": int(rank) if rank.isdecimal() else None,
            "count": len(seconds),
            "step_s": _median(seconds),
            "samples_per_s": sum(samples) / sum(seconds) if samples else None,
            "tokens_per_s": sum(tokens) / sum(seconds) if tokens else None,
            "collective_s": _median(collectives),
            "loss": losses[-1] if losses else None,
        }
        return json.dumps(report).encode()


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def _median(values: list[float]) -> float | None:
    """The lower median, since pauses can only make a step longer."""
    return sorted(values)[(len(values) - 1) // 2] if values else None


def _from_environment(names: tuple[str, ...]) -> str | None:
    return next((os.environ[name][:255] for name in names if os.environ.get(name)), None)


_reporter = _Reporter()
