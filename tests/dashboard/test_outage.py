"""`serve` while Kafka does not answer, in Chromium."""

from contextlib import closing

import pytest
import requests
from playwright.sync_api import expect

from tests.chaos.live_fleet import LiveFleet
from tests.support.metrics import address_of


@pytest.mark.stops_kafka
def test_it_says_that_it_is_blind_starts_from_its_file_and_connects_later(kafka, prefix, pipeline, start, page):
    start("process", env=pipeline).wait_for_log("Processing")
    first = start("serve", "--port", 0, env=pipeline)
    with closing(LiveFleet(kafka.plain, f"{prefix}.telemetry")) as fleet:
        fleet.break_gpus(["n1"], gpu=3)
        page.goto(address_of(first))
        expect(page.locator("h1")).to_have_text("1 critical alert: act now")

        with kafka.frozen(1):
            expect(page.locator("h1")).to_contain_text("Blind since 2")
            expect(page.get_by_role("status")).to_contain_text("no answer from Kafka")
            page.goto("about:blank")
            first.kill()
            second = start("serve", "--port", 0, env=pipeline | {"GPUVIGIL_CONNECT_TIMEOUT_S": 1})
            second.wait_for_log("Until it answers")
            page.goto(address_of(second))

            expect(page.locator("h1")).to_contain_text("UTC, with 1 critical alert open")
            expect(page.locator(".alerts")).to_contain_text("GPU 3 on n1")
            assert requests.head(f"{address_of(second)}/healthz", timeout=30).status_code == 200

        expect(page.locator("h1")).to_have_text("1 critical alert: act now")
