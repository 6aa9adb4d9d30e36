"""Logging: short lines on standard error, with a rate limit."""

import logging
import sys
import time

from gpuvigil.schemas.text import printable

BURST = 5
BURST_WINDOW_S = 60.0


class _RateLimit(logging.Filter):
    """Passes a few warnings a minute from each line of code. Faust logs 75 a second while a broker is down."""

    def __init__(self) -> None:
        super().__init__()
        self._bursts: dict[object, tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        is_ours = record.name.startswith("gpuvigil")
        # A new Kafka cluster gives this error once, while it sets up its first group.
        if not is_ours and "GroupCoordinatorNotAvailable" in record.getMessage():
            return False
        if is_ours and record.levelno < logging.WARNING:
            return True
        source = (record.pathname, record.lineno) if is_ours else "libraries"
        now = time.monotonic()
        started_at, lines = self._bursts.get(source, (now, 0))
        if now - started_at > BURST_WINDOW_S:
            started_at, lines = now, 0
        self._bursts[source] = started_at, lines + 1
        # Warnings about recordings are not limited, since each is logged only once for its file.
        return lines < (BURST if is_ours else 1) or ".recordings." in record.name


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if not record.name.startswith("gpuvigil"):
            message = f"{record.name.partition('.')[0]}: {' '.join(message.split())[:300]}"
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return printable(prefix + message)


class _CurrentStderr(logging.Handler):
    """Looks up standard error each time, since a progress bar replaces it while the bar is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def set_up_logging(*, debug: bool) -> None:
    if debug:
        logging.basicConfig(level=logging.INFO)
        return
    handler = _CurrentStderr()
    handler.addFilter(_RateLimit())
    handler.setFormatter(_OneLine())
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.getLogger("gpuvigil").setLevel(logging.INFO)
