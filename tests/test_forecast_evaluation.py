"""The predictor on real records, and the yardstick of its simulated fleets."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.evaluation import precursors, repeat_faults, titan
from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.kinds import Severity
from gpuvigil.simulator.fleet import Fleet
from gpuvigil.simulator.wear import REPAIR_S, Course, Defect, draw_defects
from tests.support.scenes import DAY, HOUR, at


def test_it_learns_the_base_rate_of_real_servers_and_never_sees_the_future(traces):
    faults = repeat_faults.read(traces)
    earlier = repeat_faults.Faults(*(each[faults.days < 20] for each in faults))

    forecasts, _ = repeat_faults.forecast(faults, 170)

    assert forecasts[100:].mean() == pytest.approx(repeat_faults.followed(faults, 170)[100:].mean(), rel=0.25)
    assert (repeat_faults.forecast(earlier, 21)[0] == forecasts[:21]).all()


def test_it_finds_the_cage_and_the_batch_on_a_tenth_of_titan(traces):
    stays = titan.read(traces)

    odds = titan.odds_ratios(titan.learn(stays[stays.gpu.str.endswith("7")]))

    assert odds["cage"]["2"] > 2 * odds["cage"]["1"] > 3 * odds["cage"]["0"]
    assert odds["first year"]["2014"] > 3 * odds["first year"]["2017"]


@pytest.mark.parametrize(
    ("gpu", "hours_before", "is_true", "is_foreseen"),
    [(1, 24, True, True), (1, 0.5, True, False), (1, 73, False, False), (1, -1, False, False), (2, 24, False, False)],
    ids=["in time", "too late to act", "too early", "afterwards", "another GPU"],
)
def test_judging_a_warning(gpu, hours_before, is_true, is_foreseen):
    defect = Defect("decay", 0, [1], 90 * DAY, Course(4 * DAY, xid=48))
    subjects, time = [Subject(node="sim-000", gpu=gpu)], at(defect.end_s - hours_before * HOUR)
    alert = SimpleNamespace(id="a", severity=Severity.WARNING, resolution=None, subjects=subjects, time=time)

    result = precursors.judge([alert, alert], [defect], None)

    assert [came_true for _, came_true in result.warnings] == [is_true]
    assert [lead_s is not None for _, lead_s in result.leads_s] == [is_foreseen]


def test_half_of_the_simulated_signs_lead_nowhere():
    defects = draw_defects(Fleet(512).hardware, 365 * DAY, 200, seed=0)

    signs = [each.fails for each in defects if each.course.seconds]
    assert np.mean(signs) == pytest.approx(0.5, abs=0.05)


def test_the_gpus_of_a_node_that_fails_are_lost_and_then_each_replaced():
    fleet = Fleet(8, step_s=HOUR)
    fleet.defects = [Defect("sudden", 0, list(range(8)), HOUR, Course(0, xid=79))]

    first, failed, *_, last = fleet.records(REPAIR_S + 3 * HOUR)

    assert ({each.status for each in failed.gpus}, len(failed.events)) == ({"lost"}, 8)
    assert len({each.uuid for each in (*first.gpus, *last.gpus) if not each.status}) == 16
