"""Forecasts spares at the start of each quarter of Titan's life, and compares them with what was then replaced."""

import os
import sys
from dataclasses import replace
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from gpuvigil.analysis.survival.estimates import Estimator
from gpuvigil.analysis.survival.lives import lives_of
from gpuvigil.analysis.survival.service import Service, read_service
from gpuvigil.collectors.repairs.log import LogOptions, read_log
from gpuvigil.history.database import Database
from gpuvigil.history.service_life import add_repair_log
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.repairs import paginate
from gpuvigil.schemas.survival import SPARES_DAYS
from gpuvigil.schemas.units import DAY_S

QUARTERS = [datetime(year, month, 1, tzinfo=UTC) for year, month in product(range(2015, 2020), (1, 4, 7, 10))]


def as_known_at(service: Service, time: float) -> Service:
    faults = [fault for fault in service.faults if fault.time <= time]
    return replace(service, end=min(service.end, time), logged_at=time, faults=faults, is_current=service.end > time)


def main() -> None:
    if not (folder := os.environ.get("GPUVIGIL_TEST_DATA")):
        sys.exit("Set GPUVIGIL_TEST_DATA (see CONTRIBUTING.md).")
    log, database = read_log(Path(folder, "traces/other/titan-gpu-lives.csv.gz"), LogOptions()), Database.open(None)
    for page in paginate("titan", utc(log.time), log.stays):
        add_repair_log(database, page)
    services, held = read_service(database, "titan"), []
    replaced_at = [fault.time for spell in lives_of(services)[0] for fault in spell.faults if fault.takes_a_spare]
    for quarter in QUARTERS:
        start, end = quarter.timestamp(), quarter.timestamp() + SPARES_DAYS * DAY_S
        if end <= log.time:
            spells, in_service = lives_of(as_known_at(each, start) for each in services if each.start < start)
            spares = Estimator(spells).spares(None, range(len(spells)), len(in_service))
            actual = sum(start < time <= end for time in replaced_at)
            held.append(spares.low <= actual <= spares.high)
            print(f"{quarter:%Y-%m}  forecast {spares.expected:.0f} ({spares.low} to {spares.high}), actual {actual}")
    print(f"The interval held in {sum(held)} of {len(held)} quarters.")


if __name__ == "__main__":
    main()
