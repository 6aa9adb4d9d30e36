"""The simulator's healthy behaviour, against ranges measured on real training runs.

Each test finds its nodes in one ordinary fleet by their readings, so it also checks that fleets have such nodes.
"""

from collections import defaultdict
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from gpuvigil.simulator.faults import Fault
from gpuvigil.simulator.fleet import Fleet
from gpuvigil.simulator.training import any_training
from tests.support.scenes import HOUR, MINUTE

NODES, STEP_S = 96, 15


def by_node(records):
    """Each node's readings, as arrays by sample and GPU."""
    grouped = defaultdict(list)
    for record in records:
        grouped[record.node].append(record)
    nodes = []
    for own in grouped.values():
        node = SimpleNamespace(**{name: np.array([each.metrics[name] for each in own]) for name in own[0].metrics})
        node.model = own[0].gpus[0].model
        node.jobs = {job for each in own for gpu in each.gpus for job in gpu.jobs or ()}
        node.power = node.power_w / node.power_limit_w
        node.memory = node.memory_used_bytes / node.memory_total_bytes
        node.is_averaged = (node.temperature_c % 1).any()
        node.training = (node.utilization_pct > 95).all(-1) & (node.memory_utilization_pct > 0).all(-1)
        nodes.append(node)
    return nodes


@pytest.fixture(scope="module")
def nodes():
    return by_node(Fleet(8 * NODES, seed=1, step_s=STEP_S).records(1.5 * HOUR))


@pytest.fixture(scope="module")
def trainers(nodes):
    """The nodes that run one training job throughout, and report single readings."""
    return [n for n in nodes if len(n.jobs) == 1 and n.memory.all() and n.training.mean() > 0.6 and not n.is_averaged]


def spans(flags):
    """A slice for each run of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2)]


def within(values, low, high):
    return np.size(values) > 0 and low <= np.min(values) and np.max(values) <= high


def test_in_a_save_one_rank_shows_blips_while_the_others_spin(nodes):
    """Real saves: 10 minutes at 26 % of the limit, and blips of 5 to 15 % in 20 to 30 % of the samples."""
    minutes, blips, constant_s = [], [], []
    for node in nodes:
        spinning = ((node.utilization_pct == 100) & (node.memory_utilization_pct == 0))[:, 1:].all(-1)
        for save in (span for span in spans(spinning) if span.stop < len(spinning)):
            minutes.append((save.stop - save.start) * STEP_S / MINUTE)
            blips += node.utilization_pct[save, 0].tolist()
            assert node.utilization_pct[save, 0].any()
            assert within(node.power[save], 0.14, 0.3)
            assert node.memory[save].min() > 0.3
            constant_s += [len(list(same)) * STEP_S for _, same in groupby(node.power_w[save, 1])]

    assert within(minutes, 1.75, 12.25)
    assert max(minutes) > 8
    assert within([blip for blip in blips if blip], 5, 15)
    assert 0.15 < np.mean(np.array(blips) > 0) < 0.35
    assert 60 <= max(constant_s) <= 150


def test_a_job_with_slow_saves_ends_with_one():
    jobs = [list(any_training(np.random.default_rng(seed), "1", 3 * HOUR, already_running=True)) for seed in range(200)]
    saving = [job for job in jobs if any(np.any(phase.waiting_pct) for phase in job)]

    assert 25 < len(saving) < 65
    for job in saving:
        runs = [list(run) for _, run in groupby(job, lambda phase: np.any(phase.waiting_pct))]
        assert np.any(runs[-1][-1].waiting_pct)
        assert 2 * MINUTE - 1 < sum(phase.seconds for phase in runs[-1]) < 12 * MINUTE + 1


def test_an_allocator_levels_off_or_is_released_or_jitters_near_full(trainers):
    """Real: 2 to 25 steps a run, mostly of 1 to 5 %; or jitter between 85 and 100 %, with a deviation of 3 to 4 %."""
    levelling, released, jittering = [], [], []
    for node in (each for each in trainers if (np.ptp(each.memory, axis=1) > 0).any()):
        drops = (np.diff(node.memory, axis=0) < 0).sum(0).mean()
        (jittering if drops > 20 else released if drops else levelling).append(node.memory)

    steps = np.diff(np.hstack(levelling), axis=0)
    early, late = (np.count_nonzero(half) for half in np.array_split(steps, 2))
    assert early > 4 * late > 0
    assert 2 < (early + late) / steps.shape[1] < 25
    assert 0.01 < np.median(steps[steps > 0]) < 0.05
    assert within([memory.max() for memory in released], 0.95, 1)
    assert within(np.hstack(jittering), 0.8, 1)
    assert within([memory.std() for memory in jittering], 0.02, 0.055)


def test_swinging_power_is_read_at_different_moments_and_barely_moves_the_temperature(trainers):
    """Real: 18 to 23 % of the limit at the 5th percentile, 79 to 97 % at the 95th, and correlations of 0.1 to 0.9."""
    swinging = [node for node in trainers if node.power[node.training].std() > 0.15]

    assert len(swinging) >= 2
    for node in swinging:
        power = node.power[node.training]
        assert 0.17 < np.percentile(power, 5) < 0.33
        assert 0.75 < np.percentile(power, 95) < 1.01
        assert -0.2 < np.corrcoef(power[:, 0], power[:, 1])[0, 1] < 0.9
        assert np.ptp(power.mean(0)) < 0.08
        assert np.median(np.abs(np.diff(node.temperature_c[node.training], axis=0))) <= 3


def test_clocks_jump_at_the_power_cap(trainers):
    """Real: 590 to 1,750 MHz around 1,250, with a deviation of 17 %, and two chips 6 % apart."""
    capped = [n for n in trainers if n.sm_clock_mhz[n.training].std() > 0.08 * n.sm_clock_mhz[n.training].mean()]

    assert len(capped) >= 2
    for node in capped:
        clocks = node.sm_clock_mhz[node.training] / np.median(node.sm_clock_mhz[node.training])
        assert 0.4 < np.percentile(clocks, 1) < 0.6
        assert 1.25 < np.percentile(clocks, 99) < 1.5
        assert 0.1 < clocks.std() < 0.22
        assert 0.01 < 1 - clocks.mean(0).min() / np.median(clocks.mean(0)) < 0.06
        assert 0.96 < np.median(node.power[node.training]) <= 1


def test_averaged_samples_are_fractional_and_smear_a_step_of_memory(nodes):
    averaged = [node for node in nodes if node.is_averaged]
    desktops_and_odd_jobs = [node for node in averaged if len(node.jobs) != 1]
    changing = [np.diff(node.memory[:, gpu]) != 0 for node in desktops_and_odd_jobs for gpu in range(8)]

    assert 0.07 < len(averaged) / NODES < 0.25
    assert any((node.utilization_pct % 1).any() for node in averaged)
    assert not any((node.utilization_pct % 1).any() for node in nodes if not node.is_averaged)
    assert np.median([span.stop - span.start for each in changing for span in spans(each)]) == 2


def test_cycling_air_moves_a_whole_node():
    """Real: all eight GPUs rise and fall by 10 °C every six minutes, at steady power."""
    steady = Fleet(8 * 40, seed=2, step_s=STEP_S, gangs=[range(40)])
    temperatures = np.array([node.temperature_c for node in by_node(steady.records(HOUR)) if not node.is_averaged])
    # The nodes of one job share their work, so what is left over beside the median node is their air.
    air = (temperatures - np.median(temperatures, axis=0))[:, 20:]
    periods_s = np.arange(3 * MINUTE, 20 * MINUTE, 5)
    waves = np.exp(2j * np.pi * np.arange(air.shape[1]) * STEP_S / periods_s[:, None])
    swings = 4 * np.abs(waves @ (air - air.mean(1, keepdims=True))) / air.shape[1]
    cycling = swings[swings.mean(-1).max(-1) > 3]

    assert 2 <= len(cycling) <= 10
    assert within(np.median(cycling.max(1), axis=-1), 3.5, 10.5)
    assert within(periods_s[cycling.mean(-1).argmax(1)], 4.8 * MINUTE, 12.5 * MINUTE)


def test_desktops_run_unnamed_bursty_jobs_and_stop_their_fans_when_cool(nodes):
    desktops = [node for node in nodes if "GeForce" in node.model and not node.is_averaged]
    fan, temperature, utilization, memory = (
        np.hstack([getattr(node, name) for node in desktops])
        for name in ("fan_pct", "temperature_c", "utilization_pct", "memory")
    )
    change = np.diff((fan > 0).astype(int), axis=0)

    assert not any(node.jobs or hasattr(node, "ecc_corrected_total") for node in desktops)
    assert all(node.memory[:, 0].min() > 0.005 for node in desktops)
    assert (memory == 0).any()
    assert 15 < utilization[memory > 0.05].mean() < 60
    assert within(fan[fan > 0], 30, 100)
    assert temperature[fan == 0].max() <= 62
    assert np.median(temperature[1:][change > 0]) > np.median(temperature[1:][change < 0]) + 8


def test_most_training_is_steady(trainers):
    steady = [n for n in trainers if not np.ptp(n.memory, axis=1).any() and n.power[n.training].std() < 0.1]

    assert 0.5 < len(steady) / len(trainers) < 0.85


def test_a_dead_rank_holds_its_memory_while_the_rest_of_the_job_spins():
    fleet = Fleet(8, faults=[Fault("dead_rank", 0, list(range(8)), 300, 900, size=0.3)], step_s=STEP_S)
    (node,) = by_node(fleet.records(1200))
    hung = slice(300 // STEP_S, None)

    assert (node.utilization_pct[hung] == [100, 100, 0, 100, 100, 100, 100, 100]).all()
    assert (node.memory[hung] == node.memory[0]).all()
    assert not node.memory_utilization_pct[hung].any()
    assert [(label["kind"], label["gpus"]) for label in fleet.labels()] == [("job_hung", list(range(8)))]


def test_a_faulty_node_is_a_server_that_trains_steadily():
    faults = [Fault("noisy_power", node, [0], start_s=MINUTE) for node in range(40)]

    for node in by_node(Fleet(8 * 40, seed=1, faults=faults, step_s=STEP_S).records(9 * MINUTE)):
        assert node.training.mean() > 0.8
        assert not node.is_averaged
        assert not np.ptp(node.memory)
        assert node.power[node.training, 0].std() > 3 * node.power[node.training, 1].std()


def test_the_same_seed_gives_the_same_records():
    first, again, other = ([r.encode() for r in Fleet(192, seed, step_s=60).records(HOUR / 2)] for seed in (1, 1, 2))

    assert first == again != other
