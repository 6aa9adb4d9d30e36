import json
from pathlib import Path

import gpuvigil
from gpuvigil.schemas.export import schema_files
from gpuvigil.schemas.telemetry import decode_telemetry
from tests.support.scenes import scene

SCHEMAS = Path(__file__).parents[1] / "docs/schemas"


def test_the_json_schema_files_match_the_code():
    on_disk = {path.name: json.loads(path.read_text()) for path in SCHEMAS.iterdir()}

    assert on_disk == {name: json.loads(text) for name, text in schema_files().items()}, "run `make schemas`"


def test_fields_from_a_later_release_are_ignored():
    (record,) = scene(1)

    assert decode_telemetry(json.dumps(json.loads(record.encode()) | {"novelty": [1]})) == record


def test_every_public_name_can_be_imported():
    assert [getattr(gpuvigil, name).__name__ for name in gpuvigil.__all__] == gpuvigil.__all__
