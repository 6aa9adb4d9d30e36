"""What the fork server imports once, for all commands."""

import gc
from importlib import import_module

for name in (
    "gpuvigil.cli",
    "gpuvigil.collectors.dcgm.exporters",
    "gpuvigil.collectors.recordings.recording",
    "gpuvigil.demo",
    "gpuvigil.doctor",
    "gpuvigil.notify",
    "gpuvigil.serve.service",
    "gpuvigil.verify.node",
    "gpuvigil.verify.this_machine",
    "gpuvigil.analysis.survival.estimates",
    "river.anomaly",
    "tests.support.forked",
):
    import_module(name)
# The children then share these objects, and their collectors do not scan them.
gc.freeze()
