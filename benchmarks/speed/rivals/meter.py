import os
import sys
import time

BROKERS, TOPIC = sys.argv[1:3]
WARM_UP, LAST = map(int, sys.argv[3:5])


class Meter:
    """Prints the whole process's CPU seconds per record, from the end of the warm-up, and exits."""

    def __init__(self) -> None:
        self._records, self._started_at = 0, 0.0

    def count(self) -> None:
        self._records += 1
        if self._records == WARM_UP:
            self._started_at = time.process_time()
        elif self._records == LAST:
            os.write(1, f"{(time.process_time() - self._started_at) / (LAST - WARM_UP)}\n".encode())
            os._exit(0)
