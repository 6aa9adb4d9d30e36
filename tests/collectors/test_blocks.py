"""A CSV read in blocks gives the records that it would line by line."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import example, given
from hypothesis import strategies as st

from gpuvigil.collectors.recordings import parse
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.recording import Recording
from gpuvigil.collectors.recordings.tables.smi_csv import SmiCsv

HEADER = (
    "host, timestamp, {identity}, name, job, temperature.gpu, power.draw [W], memory.used [MiB], memory.free [MiB], "
    "fan.speed [%], clocks_event_reasons.sw_power_cap, clocks_event_reasons.hw_slowdown"
)
ROWS = 72
CELLS = ["[N/A]", "", "0", "1e9", "junk", "[GPU is lost]", "[GPU requires reset]", '"7"', "7, 8", "2", "Active"]
# None falls within one sample of a node: a block keeps those rows together, where single lines would split them.
TIMES = ["2026/01/05 00:00:03.600", "2026/01/05 00:00:30.500", "2026-01-05T00:00:04.7Z", "never"]

edits = st.tuples(st.integers(0, ROWS - 1), st.integers(2, 11), st.sampled_from(CELLS))
moves = st.tuples(st.integers(0, ROWS - 1), st.just(1), st.sampled_from(TIMES))


def log(identity, changes, left_out):
    rows = [
        f"n{place // 4 % 2}, 2026/01/05 00:00:{place // 8:02d}.{7 * (place % 8):03d}, {place % 4}, A100, "
        f"j{place // 40}, {40 + place % 9}, {200 + place}.5 W, 100 MiB, 900 MiB, [N/A], Active, Not Active".split(", ")
        for place in range(ROWS)
    ]
    for row, column, cell in changes:
        rows[row][column] = cell
    kept = (", ".join(row) for place, row in enumerate(rows) if place not in left_out)
    return "\n".join([HEADER.format(identity=identity), *kept])


def records_of(text, block_lines):
    with tempfile.TemporaryDirectory() as folder, patch.object(parse, "BLOCK_LINES", block_lines):
        path = Path(folder, "log.csv")
        path.write_text(text)
        recording = Recording([path], ReadOptions())
        return recording.rows, [json.loads(record.encode()) for record in recording.records()]


def by_line(text):
    with patch.object(SmiCsv, "read_block", lambda *_: None):
        return records_of(text, 1)


def test_a_clean_log_takes_the_quick_way():
    text = log("index", [], [])
    (group_by_node_and_tick, quick), (rows, slow) = records_of(text, 9), by_line(text)

    assert (quick, rows) == (slow, ROWS)
    assert group_by_node_and_tick < rows / 2


@given(
    st.sampled_from(["index", "uuid"]),
    st.lists(edits, max_size=4),
    st.lists(moves, max_size=1),
    st.sets(st.integers(0, ROWS - 1), max_size=5),
    st.integers(2, 30),
)
@example("index", [(9, 2, "0")], [], set(), 2)
def test_an_untidy_log_reads_the_same_either_way(identity, changes, moved, left_out, block_lines):
    text = log(identity, changes + moved, left_out)

    assert records_of(text, block_lines)[1] == by_line(text)[1]
