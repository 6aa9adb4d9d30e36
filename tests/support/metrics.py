"""What a running command says of itself over HTTP."""

import re
from urllib.error import HTTPError
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families


def address_of(command):
    return command.wait_for(
        lambda: re.search(r"(?:Metrics are|The dashboard is) at (http://[^/\s]+\d)", command.stderr)
    )[1]


def get(url):
    try:
        with urlopen(url, timeout=30) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


class Metrics:
    """One scrape."""

    def __init__(self, command, query=""):
        try:
            _, self.text = get(f"{address_of(command)}/metrics?{query}")
        except OSError as error:
            error.add_note(f"Its exit status is {command.process.poll()}, and it wrote: {command.stderr}")
            raise
        self._samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def all(self, name, **labels):
        names = (name, f"gpuvigil_{name}")
        return [each.value for each in self._samples if each.name in names and each.labels.items() >= labels.items()]

    def sum(self, name, **labels):
        return sum(self.all(name, **labels))
