"""The real Alertmanager, on loopback."""

import json
import subprocess

import requests

from tests.support.commands import eventually
from tests.support.kafka import free_ports
from tests.support.servers import require


class Alertmanager:
    def __init__(self, folder, webhook=None):
        require("prometheus-alertmanager")
        self._folder, self._address = folder, f"127.0.0.1:{free_ports(1)[0]}"
        self.url = f"http://{self._address}"
        self.gossip = f"127.0.0.1:{free_ports(1)[0]}"
        route = {"receiver": "all", "group_by": ["alert_id"], "group_wait": "0s"}
        receiver = {"name": "all", "webhook_configs": [{"url": webhook}] if webhook else []}
        (folder / "config.yml").write_text(json.dumps({"route": route, "receivers": [receiver]}))

    def start(self, peer=None):
        flags = ["--config.file=config.yml", "--storage.path=.", f"--cluster.listen-address={self.gossip * bool(peer)}"]
        if peer:
            flags += [f"--cluster.peer={peer.gossip}", "--cluster.peer-timeout=1s", "--cluster.settle-timeout=1s"]
        command = ["prometheus-alertmanager", *flags, f"--web.listen-address={self._address}"]
        self._process = subprocess.Popen(command, cwd=self._folder, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        eventually(lambda: self.firing() is not None, "Alertmanager")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def firing(self):
        try:
            return requests.get(f"{self.url}/api/v2/alerts", timeout=30).json()
        except requests.RequestException:
            return None

    def silence(self, **labels):
        matchers = [{"name": name, "value": value, "isRegex": False} for name, value in labels.items()]
        period = {"startsAt": "2020-01-01T00:00:00Z", "endsAt": "2099-01-01T00:00:00Z"}
        silence = {"matchers": matchers, "createdBy": "test", "comment": "test"} | period
        requests.post(f"{self.url}/api/v2/silences", json=silence, timeout=30).raise_for_status()

    def labels(self, name):
        return sorted(alert["labels"].get(name) for alert in self.firing())
