"""Where the exporters are: a list in Prometheus's format for service discovery, in a file or at an address."""

import json
import logging
import re
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import yaml
from pydantic import Field, TypeAdapter, ValidationError, field_validator

from gpuvigil.collectors.prometheus.endpoint import MAX_RESPONSE_BYTES, Endpoint
from gpuvigil.schemas.base import Label, Model, Name, first_problem
from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.schemas.units import MIB

log = logging.getLogger(__name__)

PORT = 9400
MAX_TARGETS = 10_000
FILE_EVERY_S, HTTP_EVERY_S = 1.0, 10.0
TIMEOUT_S = 20.0


class Target(NamedTuple):
    url: str | None  # None for a node whose exporter is away for a while
    node: str | None = None  # in place of the name that its series give
    labels: Mapping[str, str] = {}


class _Group(Model, coerce_numbers_to_str=True):
    targets: list[Name] | None = Field(max_length=MAX_TARGETS)
    labels: dict[Name, str | None] | None = None

    @field_validator("targets", "labels", mode="before")
    @classmethod
    def _absent_if_empty(cls, given: object) -> object:
        """YAML is read as text alone, so that a rack 07 keeps its zero. A key with no value then has an empty one."""
        return given or None


_GROUPS = TypeAdapter(list[_Group])
_LABELS = TypeAdapter(dict[Name, Label])


class Discovery:
    """Keeps `targets` up to date in a thread. While their source fails, the last ones stay."""

    def __init__(self, name: str, find: Callable[[], list[Target]], every_s: float) -> None:
        """Raises `GpuvigilError` if the source fails at the start."""
        self._name, self._find, self._every_s = name, find, every_s
        self.targets = self._read()

    def follow(self, stop: threading.Event) -> None:
        threading.Thread(target=self._follow, args=(stop,), daemon=True).start()

    def _follow(self, stop: threading.Event) -> None:
        trouble = None
        while not stop.wait(self._every_s):
            try:
                self.targets, trouble = self._read(), None
            except GpuvigilError as error:
                if trouble != (trouble := str(error)):
                    log.warning("%s The last targets stay.", error)

    def _read(self) -> list[Target]:
        try:
            if len(found := self._find()) > MAX_TARGETS:
                raise InputError(f"it has over {MAX_TARGETS:,}, so share them among several collectors")
        except GpuvigilError as error:
            raise type(error)(f"Cannot read the targets in {self._name}: {str(error).rstrip('.')}.") from None
        return found


def listed_at(place: str) -> Discovery:
    """`place` is a file of `file_sd`, or an address of `http_sd`."""
    if "://" not in place:
        return Discovery(place, _TargetFile(Path(place)).read, FILE_EVERY_S)
    endpoint = Endpoint(place, 80, headers={"X-Prometheus-Refresh-Interval-Seconds": f"{HTTP_EVERY_S:g}"})
    return Discovery(str(endpoint), lambda: _targets(endpoint.fetch(endpoint.given_path, TIMEOUT_S)), HTTP_EVERY_S)


class _TargetFile:
    def __init__(self, path: Path) -> None:
        self._path, self._targets = path, lru_cache(maxsize=1)(_targets)

    def read(self) -> list[Target]:
        try:
            with self._path.open("rb") as file:
                content = file.read(MAX_RESPONSE_BYTES + 1)
        except OSError as error:
            raise InputError(str(error.strerror)) from None
        if len(content) > MAX_RESPONSE_BYTES:
            raise InputError(f"it is over {MAX_RESPONSE_BYTES // MIB} MiB")
        return self._targets(content, self._path.suffix.lower() in (".yml", ".yaml"))


def _targets(content: bytes, is_yaml: bool = False) -> list[Target]:
    """Parses a list of targets. An empty list is valid. An empty file is not, as it may be half written."""
    try:
        groups = _GROUPS.validate_python(yaml.load(content, yaml.BaseLoader) if is_yaml else json.loads(content))
        return [_target(address, group.labels or {}) for group in groups for address in group.targets or ()]
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else " ".join(str(error).split())[:200]
        example = '[{"targets": ["gpu-1:9400"], "labels": {"rack": "r1"}}]'
        raise InputError(f"{cause}. It should be a list such as {example}") from None


def _target(address: str, given: Mapping[str, str | None]) -> Target:
    """As in Prometheus, labels that begin with __ shape the request, and are not kept."""
    url, labels = address.strip(), {name: text for name, text in given.items() if text}
    if "://" not in url:
        port = "" if re.search(r":[0-9]+$", url) else f":{PORT}"
        query = {name.removeprefix("__param_"): text for name, text in labels.items() if name.startswith("__param_")}
        path = labels.get("__metrics_path__", "/metrics") + f"?{urlencode(query)}" * bool(query)
        url = f"{labels.get('__scheme__', 'http')}://{url}{port}{path}"
    Endpoint(url, PORT)  # raises if it is no address
    kept = _LABELS.validate_python({name: text for name, text in labels.items() if not name.startswith("__")})
    return Target(url, kept.pop("node", None), kept)
