import pytest

from gpuvigil.schemas.surroundings import Port
from tests.support.scenes import DAY, HOUR, IDLE, MINUTE, alerts_of, scene, seconds_in, story

SOUND = {
    "ecc_corrected_total": 5000,
    "ecc_uncorrected_total": 0,
    "ecc_uncorrected_lifetime_total": 2,
    "remap_pending": 0,
    "remap_failed": 0,
    "pcie_link_width": 8,
    "pcie_link_generation": 4,
    "pcie_replays_total": 900,
    "nvlink_links_up": 12,
    "nvlink_crc_errors_total": 40_000,
}


def from_minute_10(changes):
    """GPU 1 departs from a healthy GPU with a past. `changes` gets the seconds since then."""
    return lambda t, gpu: SOUND | (changes(t - 600) if gpu == 1 and t >= 600 else {})


@pytest.mark.parametrize(
    ("changes", "kind", "severity", "words"),
    [
        (lambda t: {"ecc_uncorrected_total": 3}, "memory_errors", "critical", "uncorrectable"),
        (lambda t: {"ecc_uncorrected_lifetime_total": 3}, "memory_errors", "critical", "uncorrectable"),
        (lambda t: {"remap_failed": 1}, "memory_errors", "critical", "failed to remap"),
        (lambda t: {"remap_pending": 1}, "memory_errors", "warning", "needs a reset"),
        (lambda t: {"ecc_corrected_total": 5000 + 5 * t}, "memory_errors", "warning", "corrected about"),
        (lambda t: {"pcie_link_width": 4}, "link_degraded", "warning", "Gen4 x4 under load, down from Gen4 x8"),
        (lambda t: {"pcie_link_generation": 1}, "link_degraded", "warning", "Gen1 x8"),
        (lambda t: {"pcie_replays_total": 900 + t // 3}, "link_degraded", "warning", "where 8 are allowed"),
        (lambda t: {"nvlink_links_up": 11}, "link_degraded", "warning", "11 NVLinks up, down from 12"),
        (lambda t: {"nvlink_links_up": 12 - (t % 180 < 30)}, "link_degraded", "warning", "NVLinks"),
        (lambda t: {"nvlink_crc_errors_total": 40_000 + t}, "link_degraded", "warning", "CRC"),
    ],
)
def test_each_sign_is_one_alert_that_names_it(changes, kind, severity, words):
    (alert,) = alerts_of(scene(25 * MINUTE, from_minute_10(changes), step=10))

    assert story([alert]) == [(kind, severity, [1])]
    assert words in alert.summary


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(lambda t: {}, id="a past, and x8 all along"),
        pytest.param(lambda t: {name: 0 for name in SOUND if name.endswith("_total")}, id="counters reset"),
        pytest.param(lambda t: {"ecc_uncorrected_total": 0x7FFFFFF2} if t < 90 else {}, id="a blank marker"),
        pytest.param(lambda t: {"ecc_corrected_total": 5000 + t // 60}, id="a trickle"),
        pytest.param(lambda t: IDLE | {"pcie_link_generation": 1}, id="an idle link sleeps"),
    ],
)
def test_history_resets_and_power_saving_raise_nothing(changes):
    assert alerts_of(scene(HOUR, from_minute_10(changes), step=10)) == []


def test_corrected_errors_that_quicken_are_a_ticket_long_before_they_are_a_storm():
    def script(t, gpu):
        return {"ecc_corrected_total": t // 1800 + max(t - DAY, 0) // 30}

    assert story(alerts_of(scene(DAY + 2 * HOUR, script, step=200, gpus=1))) == [("memory_errors", "info", [0])]


def test_an_error_that_is_both_logged_and_counted_is_one_episode():
    script = from_minute_10(lambda t: {"ecc_uncorrected_total": int(t < 1800)})

    alerts = alerts_of(scene(2 * HOUR, script, step=20, xids={600: [(1, 48)]}))

    assert story(alerts) == [("xid", "critical", [1]), ("xid", "recovered", [1])]


def test_a_narrowed_link_does_not_resolve_while_the_gpu_is_idle():
    script = from_minute_10(lambda t: {"pcie_link_width": 4} if t < 600 else IDLE)

    assert story(alerts_of(scene(2 * HOUR, script, step=30))) == [("link_degraded", "warning", [1])]


def with_port(port_at):
    for record in scene(3 * HOUR, gpus=1, step=60):
        ports = [Port(name="mlx5_0/1", **{"up": True, "rate_gbps": 400} | port_at(seconds_in(record)))]
        yield record.model_copy(update={"ports": [*ports, Port(name="uncabled/1", up=False)]})


@pytest.mark.parametrize(
    ("port_at", "words"),
    [
        (lambda t: {"up": not 600 <= t < 1500}, "has been down"),
        (lambda t: {"link_downed_total": 200 + min(t // 300, 4)}, "went down 3 times"),
        (lambda t: {"rate_gbps": 100 if 600 <= t < 1500 else 400}, "100 Gb/s, down from 400"),
        (lambda t: {"symbol_errors_total": min(t, 200)}, "symbol errors"),
    ],
)
def test_a_bad_infiniband_port_fires_and_clears_after_a_stable_time(port_at, words):
    alerts = alerts_of(with_port(port_at))

    assert story(alerts) == [("link_degraded", "warning", [None]), ("link_degraded", "recovered", [None])]
    assert words in alerts[0].summary
    assert alerts[0].evidence["ports"] == ["mlx5_0/1"]


def test_one_flap_of_a_port_raises_nothing():
    assert alerts_of(with_port(lambda t: {"up": t != 600, "link_downed_total": int(t >= 600)})) == []
