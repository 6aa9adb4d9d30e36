"""Nothing that a checkpoint holds can be lost without an error."""

import dataclasses
import json
import typing
from pathlib import Path

import pytest
from msgspec import msgpack

from gpuvigil.models.detectors.registry import NODE_DETECTORS
from gpuvigil.models.fleet.stage import FleetStage, FleetStageState
from gpuvigil.models.node.stage import NodeStage
from gpuvigil.models.node.state import NodeStageState
from gpuvigil.models.node.window_state import Rows
from gpuvigil.schemas.compression import zstd
from gpuvigil.schemas.errors import GpuvigilError
from tests.support.scenes import at

STORED = Path(__file__).with_name("stored")


def stored_names(annotation):
    """Each attribute that a checkpoint holds, and its stored name. A named tuple stores its fields by position."""
    if dataclasses.is_dataclass(annotation):
        names = {field.name: field.metadata["alias"] for field in dataclasses.fields(annotation)}
    else:
        names = {name: place for place, name in enumerate(getattr(annotation, "_fields", ()))}
    for name, stored_as in names.items():
        yield f"{annotation.__name__}.{name} {stored_as}"
        yield from stored_names(typing.get_type_hints(annotation)[name])
    for argument in typing.get_args(annotation):
        yield from stored_names(argument)


def test_the_stored_names_are_those_on_record():
    """A field with a default may be added to the list. Any other change of a stored name needs a migration."""
    columns = [f"column {name} {stop - start}" for name, (start, stop) in Rows(NODE_DETECTORS).spans.items()]
    names = {*stored_names(NodeStageState), *stored_names(FleetStageState), *columns}

    assert sorted(names) == (STORED / "names.txt").read_text().splitlines()


def plain_data(snapshot):
    return msgpack.decode(zstd.decompress(snapshot[1:]))


def edited(name, edit, version="v2"):
    snapshot = (STORED / version / f"live.{name}.snapshot").read_bytes()
    plain = plain_data(snapshot)
    edit(plain)
    return snapshot[:1] + zstd.compress(msgpack.encode(plain))


def test_the_summaries_that_wait_in_a_checkpoint_of_version_4_are_kept():
    """The stored checkpoints have none, so some are put in as that version listed them."""
    entries = map(json.loads, (STORED / "v1/summaries.jsonl").read_bytes().splitlines())
    summary = next(entry for entry in entries if entry["type"] == "summary")
    listed = [summary | {"node": node, "time": at(second)} for node, second in (("b", 30), ("a", 30), ("b", 60))]

    def add(state):
        state["clusters"]["default", None]["waiting"] = {7: listed}

    restored = plain_data(FleetStage(edited("fleet", add, "v4")).snapshot())

    waiting = restored["clusters"]["default", None]["waiting"][7]
    times = {node: [each["time"] for each in own] for node, own in waiting.items()}
    assert times == {"a": [at(30)], "b": [at(30), at(60)]}


def test_a_stored_field_that_no_class_declares_is_an_error():
    def rename(state):
        (history,) = (
            each
            for each in state["nodes"]["default", None, "xids"]["xids"]["histories"].values()
            if each["bursts"] and 48 in each["codes"]
        )
        history["burst_times"] = history.pop("bursts")

    with pytest.raises(GpuvigilError, match=r"cannot restore .*burst_times"):
        NodeStage(snapshot=edited("node", rename))
    with pytest.raises(GpuvigilError, match=r"cannot restore .*unheard_of"):
        FleetStage(edited("fleet", lambda state: state.update(unheard_of=1)))


def test_a_stored_column_that_nothing_declares_is_an_error():
    def rename(state):
        state["columns"]["clock.typical"] = state["columns"].pop("clock.usual")

    with pytest.raises(GpuvigilError, match=r"cannot restore \(column clock.typical\)"):
        NodeStage(snapshot=edited("node", rename))
