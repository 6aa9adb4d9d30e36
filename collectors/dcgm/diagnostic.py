"""Reads the output of `dcgmi diag -j`, of DCGM 3 and 4."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, Field, ValidationError

from gpuvigil.schemas.base import Model


class _Result(Model):
    gpu: int | str | None = Field(None, validation_alias=AliasChoices("entity_id", "gpu_id", "gpu_ids"))
    status: str = ""
    warnings: str | list[dict[str, Any]] = []


class _Test(Model):
    name: str
    results: list[_Result] = []
    test_summary: _Result = _Result()


class _Category(Model):
    tests: list[_Test] = []


class Diagnostic(Model):
    test_categories: list[_Category] = []
    runtime_error: str | None = None  # it could not run

    def failures(self) -> Iterator[str]:
        for test in (test for category in self.test_categories for test in category.tests):
            failed = [each for each in test.results if _has_failed(each)] or filter(_has_failed, [test.test_summary])
            for result in failed:
                said = result.warnings
                text = said if isinstance(said, str) else " ".join(str(each.get("warning", "")) for each in said)
                where = "" if result.gpu is None else f" on GPU {result.gpu}"
                yield f"dcgmi's test {test.name} failed{where}" + f": {text.strip()}" * bool(text.strip())


class _Output(Model):
    diagnostic: Diagnostic = Field(validation_alias=AliasChoices("DCGM Diagnostic", "DCGM GPU Diagnostic"))


def read_diagnostic(output: str) -> Diagnostic | None:
    """None for the output of any other program. ssh or srun may have printed lines around it."""
    try:
        found, _ = json.JSONDecoder().raw_decode(output, max(output.find("{"), 0))
        return _Output.model_validate(found).diagnostic
    except (ValueError, ValidationError):
        return None


def _has_failed(result: _Result) -> bool:
    return result.status.lower() == "fail"
