"""gpuvigil's own records, one a line."""

from collections.abc import Sequence
from typing import Self

from pydantic import ValidationError

from gpuvigil.collectors.recordings.cells import BadLineError
from gpuvigil.collectors.recordings.section import File, Section
from gpuvigil.collectors.rows import WholeRecord
from gpuvigil.schemas.base import first_problem
from gpuvigil.schemas.telemetry import Telemetry, decode_telemetry


class JsonLines(Section):
    @classmethod
    def opened_by(cls, line: str, file: File) -> Self | None:
        return cls(file) if line.lstrip().startswith("{") else None

    def read(self, line: str) -> Sequence[WholeRecord]:
        try:
            entry = decode_telemetry(line, self._file.options.site_metrics)
        except ValidationError as error:
            is_record = any(f'"{name}"' in line for name in ("gpus", "schema_version", "type"))
            is_json = error.errors(include_input=False)[0]["type"] != "json_invalid"
            problem = "no metric has these names; pass --map" if is_json else "JSON Lines needs one whole object a line"
            raise BadLineError(first_problem(error) if is_record else problem) from None
        if not isinstance(entry, Telemetry):
            return []
        return [WholeRecord(entry.time.timestamp(), entry.node, entry.cluster, line)]
