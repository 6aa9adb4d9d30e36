"""Takes up a changed config file while a command runs."""

import logging
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Generic, TypeVar

from prometheus_client import CollectorRegistry, Gauge

from gpuvigil.config import Settings
from gpuvigil.schemas.errors import GpuvigilError

log = logging.getLogger(__name__)

POLL_S = 1.0

Built = TypeVar("Built")


class Reloading(Generic[Built]):
    """Holds what `build` made of the latest config that it accepted. It uses only the settings named in `live`."""

    def __init__(
        self, path: Path | None, load: Callable[[], Settings], build: Callable[[Settings], Built], live: Collection[str]
    ) -> None:
        self._path, self._load, self._build, self._live = path, load, build, live
        self._content = self._read()
        self.settings = self._in_force = load()  # as at the start
        self._built = build(self.settings)

    def current(self) -> Built:
        return self._built

    def watch(self, registry: CollectorRegistry, stop: threading.Event) -> None:
        refused = Gauge(
            "gpuvigil_config_refused", "1 while the config file is not the one in force.", registry=registry
        )
        if self._path:
            threading.Thread(target=self._watch, args=(refused, stop), daemon=True).start()

    def _watch(self, refused: Gauge, stop: threading.Event) -> None:
        before = self._content
        while not stop.wait(POLL_S):
            # A file that is half written may be valid too, so it has to stay the same for a moment.
            if (content := self._read()) == before != self._content:
                self._content = content
                refused.set(not self._take_up())
            before = content

    def _take_up(self) -> bool:
        try:
            settings = self._load()
            if any(name in self._live for name in _differences(settings, self._in_force)):
                changes = {name: getattr(settings, name) for name in self._live}
                self._built = self._build(self.settings.model_copy(update=changes))
                log.info("Took up the changes in %s.", self._path)
        except GpuvigilError as error:
            log.warning("Refused the changes in %s, and the old config stays. %s", self._path, error)
            return False
        self._in_force = settings
        if waiting := [name for name in _differences(settings, self.settings) if name not in self._live]:
            log.warning("If this command uses %s, the change takes a restart.", " or ".join(waiting))
        return True

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes() if self._path else None
        except OSError:
            return None


def _differences(new: Settings, old: Settings) -> list[str]:
    return [name for name, value in new if value != getattr(old, name)]
