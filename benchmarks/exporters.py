"""One collector that scrapes 500 exporters every 10 s, while a fifth of them hang. It prints Markdown."""

import json
import resource
import subprocess
import tempfile
import time
from collections import defaultdict
from datetime import datetime
from itertools import chain, pairwise
from pathlib import Path
from statistics import median

from benchmarks.results_page import show
from gpuvigil.collectors.dcgm.fields import FIELDS
from tests.support.commands import GPUVIGIL
from tests.support.local_server import Handler, LocalServer

TARGETS, HANGING, INTERVAL_S, ROUNDS = 500, 100, 10, 12
# As many series for each GPU as the exporter's default list has.
NAMES = [*{field.metric: name for name, field in FIELDS.items() if "XID" not in name}.values()][:22]
LABELS = 'pci_bus_id="00000000:18:00.0",device="nvidia0",modelName="NVIDIA H100 80GB HBM3",namespace="ml",pod="llm"'


class Exporters(Handler):
    def do_GET(self) -> None:
        node = self.path.removeprefix("/")
        if int(node) % (TARGETS // HANGING) == 0:
            time.sleep(3 * INTERVAL_S)
            return
        value = int(time.time()) % 50 + 1
        gpus = [f'gpu="{gpu}",UUID="GPU-{node}-{gpu}",Hostname="n{node}",{LABELS}' for gpu in range(8)]
        self.answer(200, text="".join(f"{name}{{{gpu}}} {value}\n" for name in NAMES for gpu in gpus))


def main() -> None:
    with LocalServer(Exporters) as server, tempfile.TemporaryDirectory() as folder:
        urls = [f"{server.url}/{node}" for node in range(TARGETS)]
        (file := Path(folder, "targets.json")).write_text(json.dumps([{"targets": urls}]))
        flags = ["--stdout", "--interval", str(INTERVAL_S), "--count", str((TARGETS - HANGING) * ROUNDS)]
        began_at = time.monotonic()
        output = subprocess.run([GPUVIGIL, "collect", "--dcgm-targets", file, *flags], capture_output=True, check=True)
    seconds, used = time.monotonic() - began_at, resource.getrusage(resource.RUSAGE_CHILDREN)
    times = defaultdict(list)
    for record in map(json.loads, output.stdout.splitlines()):
        times[record["node"]].append(datetime.fromisoformat(record["time"]).timestamp())
    pauses = [later - earlier for earlier, later in chain.from_iterable(map(pairwise, times.values()))]
    header = (
        "| Nodes heard | Between a node's records, s: median, longest | Cores | Peak memory, MB |\n|---|---|---|---|"
    )
    cores = (used.ru_utime + used.ru_stime) / seconds
    row = f"| {len(times)} | {median(pauses):.1f}, {max(pauses):.1f} | {cores:.2f} | {used.ru_maxrss / 1000:.0f} |"
    show("exporters", [header, row])


if __name__ == "__main__":
    main()
