"""Writes the manual's JSON Schemas and its table of metrics: `python -m gpuvigil.schemas.export docs`."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from gpuvigil.schemas.actions import ActionRecord
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import SCHEMA_VERSION
from gpuvigil.schemas.dead_letters import DeadLetter
from gpuvigil.schemas.health import HEALTH_ENTRY
from gpuvigil.schemas.metrics import BUSY, LATEST, MEAN, METRICS, RATE
from gpuvigil.schemas.summaries import SUMMARY_ENTRY
from gpuvigil.schemas.telemetry import TelemetryEntry

_RECORDS: dict[str, TypeAdapter[Any]] = {
    "telemetry": TypeAdapter(TelemetryEntry),
    "summary": SUMMARY_ENTRY,
    "alert": TypeAdapter(Alert),
    "health": HEALTH_ENTRY,
    "action": TypeAdapter(ActionRecord),
    "dead-letter": TypeAdapter(DeadLetter),
}
_STORED = {None: "", MEAN: "Mean", BUSY: "Mean under load", RATE: "Rate", LATEST: "Latest"}
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def schema_files() -> dict[str, str]:
    return {
        f"{name}.v{SCHEMA_VERSION}.json": json.dumps(_DIALECT | adapter.json_schema(), indent=2) + "\n"
        for name, adapter in _RECORDS.items()
    }


def metrics_table() -> str:
    rows = [
        f"| `{name}` | {metric.meaning} | {_STORED[metric.history]} | "
        + f"`gpuvigil_gpu_{metric.exported_as}`" * bool(metric.exported_as)
        + " |\n"
        for name, metric in METRICS.items()
    ]
    return "".join(["| Metric | Meaning | In the history | Exported as |\n|---|---|---|---|\n", *rows])


if __name__ == "__main__":
    for file_name, text in schema_files().items():
        Path(sys.argv[1], "schemas", file_name).write_text(text, encoding="utf-8")
    page = Path(sys.argv[1], "reference", "metrics.md")
    page.write_text(re.sub(r"(\|.*\n)+", lambda _: metrics_table(), page.read_text("utf-8"), count=1), "utf-8")
