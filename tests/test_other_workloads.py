"""The default config on other people's training runs. `make evaluate` prints the figures."""

import pytest

from benchmarks.evaluation import workload_scores, workloads
from benchmarks.evaluation.laid_over import FAULTS
from benchmarks.evaluation.workload_report import sound_runs


def test_every_labelled_fault_is_found_and_hardly_anything_else(traces):
    runs = workloads.runs(traces)

    raised = workload_scores.as_recorded(runs)

    false = [each for each in raised if each.is_false_warning]
    assert workload_scores.missed(runs, raised) == []
    assert [each.severity for each in false] in ([], ["warning"]), false
    assert sum(each.severity == "info" for each in raised) <= 8
    # An alert that names a healthy GPU beside a faulty one counts as false.
    assert not {each.run for each in false} & {run.name for run in runs if run.faults}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.long
def test_nine_in_ten_laid_over_faults_are_found_in_time(traces, name):
    trials = workload_scores.with_faults(workloads.runs(traces), seed=0, names=[name])

    assert len(trials) >= 10
    assert sum(each.delay_s is not None for each in trials) >= 0.9 * len(trials)


@pytest.mark.long
def test_a_sound_run_raises_no_warning_however_it_is_thinned(traces):
    counts, raised = workload_scores.when_thinned(sound_runs(traces), seed=0)

    assert counts.keys() == set(workloads.THINNED_TO_S)
    assert [each for each in raised if each[1].is_false_warning] == []
