"""Reads the verdict in the output of dcgmi diag, gpu-burn or nccl-tests. Output with no verdict is not a pass."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

# What pdsh, clush, `srun --label` and `mpirun --tag-output` put before each line.
_PREFIX = re.compile(r"^ *[\w.,\[\]<>-]+: ?", re.MULTILINE)
_DCGMI_JSON = re.compile(r'"DCGM (?:GPU )?Diagnostic"')
_DCGMI_ROW = re.compile(r"\| (?P<test>[^|]*?) *\| (?P<result>(?:\w+\d+: )?(?P<status>Pass|Fail|Warn|Skip)\b[^|]*?) *\|")
_DCGMI_ERROR = re.compile(r"Error: (?:Unable to complete diagnostic|Diagnostic c).*|Aborting the iterative runs.*")
_DCGMI_HARMLESS = ("pass", "skip", "not run")
# gpu-burn can still call a GPU OK, and exit with 0, after that GPU's worker has died.
_BURN_FAILURE = re.compile(r"GPU \d+: FAULTY|\(DIED!\)|\(WARNING!\)")
_NCCL_FAILURE = re.compile(r"Out of bounds values : \d+ FAILED|Test (?:NCCL|CUDA) failure")


class Outcome(NamedTuple):
    failures: list[str]  # what the program found
    doubt: str | None = None  # why, if it found nothing, that is no pass


class _DcgmiResult(NamedTuple):
    test: str
    status: str
    detail: str


def outcome_of(output: str, passes_if: re.Pattern[str] | None = None) -> Outcome:
    """`passes_if` is for a program of the site's own. It excuses no failure of those that are known."""
    known = [each for read in (_dcgmi, _gpu_burn, _nccl_tests) if (each := read(output))]
    doubts = [outcome.doubt for outcome in known if outcome.doubt]
    if passes_if and not passes_if.search(output):
        doubts.append(f"the load's output does not match {passes_if.pattern}")
    elif not (known or passes_if):
        doubts.append("the load's output has no verdict of dcgmi, gpu-burn or nccl-tests; for others, set passes_if")
    return Outcome(
        [*dict.fromkeys(failure for outcome in known for failure in outcome.failures)], next(iter(doubts), None)
    )


def _dcgmi(output: str) -> Outcome | None:
    reports = [*_reports(output)] or [*_reports(_PREFIX.sub("", output))]
    results = [
        *(dcgmi_result for report in reports for dcgmi_result in _json_results(report, "")),
        *_table_results(output),
    ]
    mentions = len(_DCGMI_JSON.findall(output))
    if not (results or mentions):
        return None
    failed = [dcgmi_result for dcgmi_result in results if dcgmi_result.status == "fail"]
    # A test's summary repeats the failure of one of its GPUs.
    told = [dcgmi_result for dcgmi_result in failed if dcgmi_result.detail or not any(other.detail for other in failed)]
    failures = [f"dcgmi's test {dcgmi_result.test or 'run'} failed{dcgmi_result.detail}" for dcgmi_result in told]
    if odd := next(
        (dcgmi_result for dcgmi_result in results if dcgmi_result.status not in (*_DCGMI_HARMLESS, "fail")), None
    ):
        return Outcome(failures, f"dcgmi's test {odd.test or 'run'} gave {odd.status}{odd.detail}")
    if mentions > len(_DCGMI_JSON.findall(json.dumps(reports))):
        return Outcome(failures, "dcgmi's report is cut short or garbled")
    return Outcome(
        failures, None if any(dcgmi_result.status == "pass" for dcgmi_result in results) else "dcgmi passed no test"
    )


def _reports(output: str) -> Iterator[Any]:
    """ssh or srun may have printed lines around them."""
    end = 0
    for start in (match.start() for match in re.finditer(r'\{\s*"', output) if _DCGMI_JSON.search(output)):
        with suppress(ValueError, RecursionError):
            if start >= end:
                found, stop = json.JSONDecoder().raw_decode(output, start)
                if _DCGMI_JSON.search(output, start, stop):
                    end = stop
                    yield found


def _json_results(part: Any, test: str) -> Iterator[_DcgmiResult]:
    """The nesting differs between DCGM's versions, and with --iterations, so a result counts wherever it stands."""
    if isinstance(part, dict):
        test = str(part.get("name", test))
        if "runtime_error" in part:
            yield _DcgmiResult(test, "an error", f": {part['runtime_error']}")
        if status := part.get("status", part.get("Overall Result")):
            gpu = next((part[key] for key in ("entity_id", "gpu_id", "gpu_ids") if key in part), None)
            text = " ".join(_texts(part.get("warnings", part.get("Warning")))).strip()
            yield _DcgmiResult(
                test, str(status).lower(), f" on GPU {gpu}" * (gpu is not None) + f": {text}" * bool(text)
            )
    for inner in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from _json_results(inner, test)


def _texts(warnings: Any) -> list[str]:
    entries = warnings if isinstance(warnings, list) else [warnings or ""]
    return [str(entry.get("warning", "") if isinstance(entry, dict) else entry) for entry in entries]


def _table_results(output: str) -> Iterator[_DcgmiResult]:
    """A test's further GPUs are in rows with no name."""
    test = ""
    for row in _DCGMI_ROW.finditer(output):
        test = row["test"] or test
        yield _DcgmiResult(test, row["status"].lower(), f" ({row['result']})" * (row["result"] != row["status"]))
    for error in _DCGMI_ERROR.findall(output):
        yield _DcgmiResult("", "an error", f": {error.strip()}")


def _gpu_burn(output: str) -> Outcome | None:
    if not re.search(r"proc'd: |GPU \d+: (?:OK|FAULTY)\b|\(DIED!\)", output):
        return None
    tested, passed = sum(map(int, re.findall(r"Tested (\d{1,4}) GPUs", output))), re.findall(r"GPU \d+: OK\b", output)
    failures = [f"gpu-burn says: {each}" for each in _BURN_FAILURE.findall(output)]
    return Outcome(failures, None if len(passed) >= max(tested, 1) else "gpu-burn gave no verdict on some GPUs")


def _nccl_tests(output: str) -> Outcome | None:
    failures = [f"nccl-tests says: {each}" for each in _NCCL_FAILURE.findall(output)]
    started, passed = output.count("# nThread"), output.count("Out of bounds values : 0 OK")
    if not (failures or started or passed):
        return None
    return Outcome(failures, None if passed >= max(started, 1) else "nccl-tests gave no verdict")
