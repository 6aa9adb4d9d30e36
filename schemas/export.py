"""JSON Schema for consumers in other languages: `python -m gpuvigil.schemas.export docs/schemas`."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from gpuvigil.schemas.actions import ActionRecord
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import SCHEMA_VERSION
from gpuvigil.schemas.dead_letters import DeadLetter
from gpuvigil.schemas.health import HEALTH_ENTRY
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
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def schema_files() -> dict[str, str]:
    return {
        f"{name}.v{SCHEMA_VERSION}.json": json.dumps(_DIALECT | adapter.json_schema(), indent=2) + "\n"
        for name, adapter in _RECORDS.items()
    }


if __name__ == "__main__":
    for file_name, text in schema_files().items():
        Path(sys.argv[1], file_name).write_text(text, encoding="utf-8")
