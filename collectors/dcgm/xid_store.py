"""Keeps the Xid series' last values on disk, so that an Xid is not missed while the collector is down.

Each node has a file, since collectors that share a folder may scrape different nodes.
"""

import hashlib
import json
import logging
import os
from pathlib import Path

from pydantic import ValidationError

from gpuvigil.collectors.dcgm.xids import NodeXids, XidSeries
from gpuvigil.schemas.base import Model

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class _Gpu(Model):
    uuid: str | None = None
    series: dict[str, float]


class _NodeFile(Model):
    version: int
    node: str
    gpus: dict[int, _Gpu]


class XidStore:
    def __init__(self, state_dir: Path, topic_prefix: str, cluster: str) -> None:
        self._folder = state_dir / f"xids.{topic_prefix}"
        self._cluster = cluster
        self._saved: dict[str, NodeXids] = {}
        self._has_warned = False

    def load(self, node: str) -> NodeXids:
        """Empty if the file is missing, damaged or of another format."""
        try:
            stored = _NodeFile.model_validate_json(self._path(node).read_bytes())
        except (OSError, ValidationError):
            return {}
        if stored.version != FORMAT_VERSION:
            return {}
        return {index: XidSeries(gpu.uuid, gpu.series) for index, gpu in stored.gpus.items()}

    def save(self, node: str, gpus: NodeXids) -> None:
        """Call this once the node's record has been passed on. It writes only what has changed."""
        if gpus == self._saved.get(node):
            return
        stored = {index: _Gpu(uuid=gpu.uuid, series=gpu.values) for index, gpu in gpus.items()}
        path = self._path(node)
        staged = path.with_suffix(f".{os.getpid()}.new")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            staged.write_text(_NodeFile(version=FORMAT_VERSION, node=node, gpus=stored).model_dump_json(), "utf-8")
            staged.replace(path)
        except OSError as error:
            if not self._has_warned:
                log.warning("Cannot write to %s: %s. Set state_dir.", self._folder, error.strerror)
            self._has_warned = True
        else:
            self._saved[node] = dict(gpus)

    def _path(self, node: str) -> Path:
        # A node's name comes from a label, and need not be a valid file name.
        digest = hashlib.sha256(json.dumps([self._cluster, node]).encode()).hexdigest()
        return self._folder / f"{digest[:32]}.json"
