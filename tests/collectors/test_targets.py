"""Exporters that come and go."""

import json
from contextlib import closing

import pytest

from gpuvigil import GpuvigilError
from gpuvigil.collectors.dcgm import exporter as scraping
from gpuvigil.collectors.dcgm.exporters import Exporters
from gpuvigil.collectors.prometheus.targets import Target, listed_at
from gpuvigil.collectors.site_values import SiteValues
from tests.support.commands import error_of
from tests.support.local_server import Handler, LocalServer
from tests.support.scenes import at, scene
from tests.support.servers import Exporter
from tests.support.site import Site


def scrape(host):
    return f'DCGM_FI_DEV_GPU_TEMP{{gpu="0",UUID="u-{host}",Hostname="{host}"}} 40\n'


def group(exporter, **labels):
    return {"targets": [f"127.0.0.1:{exporter.server_port}"], "labels": labels}


def scraper(targets):
    def open_exporter(url, node):
        return scraping.Exporter(url, "default", SiteValues({}), node, renames_node=bool(node))

    return Exporters(targets, open_exporter, "default", {}, 0.1).records(needs_an_answer=False)


def test_a_file_is_followed_with_its_labels_and_a_target_that_is_removed_says_goodbye(start, tmp_path):
    with Exporter(scrape("n1")) as first, Exporter(scrape("pod-x")) as second:
        (file := tmp_path / "targets.json").write_text("[]")
        env = {"GPUVIGIL_LABELS": '{"site": "s", "rack": "unknown"}'}
        collector = start("collect", "--dcgm-targets", file, "--stdout", "--interval", 0.05, env=env)
        collector.wait_for_log("Found 0 exporters")

        file.write_text(json.dumps([group(first, rack="r1", __meta_x="y"), group(second, node="n2")]))
        assert collector.next_record(lambda each: each["node"] == "n1")["labels"] == {"site": "s", "rack": "r1"}

        file.write_text('[{"targ')
        collector.wait_for_log("The last targets stay")
        collector.next_record(lambda each: each["node"] == "n2" and each["gpus"])

        file.write_text(json.dumps([group(first, rack="r2")]))
        collector.next_record(lambda each: each["labels"]["rack"] == "r2")
        assert collector.interrupt() == 0

    assert [each["node"] for each in collector.records() if each.get("goodbye")] == ["n2"]
    assert [each for each in collector.records() if each["node"] == "n2"][-1]["goodbye"]


@pytest.mark.parametrize(("then", "left_open"), [([], []), ([Target(None, "n1")], ["xid"])])
def test_a_removed_node_is_forgotten_and_one_whose_exporter_is_away_keeps_its_alerts(then, left_open):
    targets = [Target(None, "n1")]
    with closing(scraper(lambda: targets)) as source:
        records = filter(None, source)
        next(records)
        targets = then
        last = next(records)
    later = [last.model_copy(update={"time": at(second)}) for second in (range(60, 900, 10) if then else [60])]

    site = Site().run(scene(60, xids={5: [(0, 48)]}), later)
    site.wait_until(900)

    assert ([each.kind for each in site.latest], [each.kind for each in site.open]) == (["xid"], left_open)


def test_hundreds_of_targets_that_hang_delay_no_other(monkeypatch):
    monkeypatch.setattr(scraping, "TIMEOUT_S", 600)
    with Exporter(scrape("n1")) as sound, Exporter(scrape("n2")) as hanging:
        hanging.gate.clear()
        targets = [*(Target(f"{hanging.url}?{number}") for number in range(200)), Target(sound.url)]

        with closing(scraper(lambda: targets)) as source:
            assert next(filter(None, source)).node == "n1"


def test_a_list_at_an_address_and_one_in_yaml_read_alike(tmp_path):
    groups = [
        {"targets": ["a", "b:1"], "labels": {"rack": "07", "__scheme__": "https", "__param_x": "1"}},
        {"targets": None},
    ]
    (file := tmp_path / "t.yml").write_text(
        "- targets: [a, 'b:1']\n  labels: {rack: 07, __scheme__: https, __param_x: 1}\n- targets:"
    )

    with Exporter(json.dumps(groups)) as server:
        found = listed_at(server.url).targets

    expected = [Target(f"https://{host}/metrics?x=1", None, {"rack": "07"}) for host in ("a:9400", "b:1")]
    assert found == listed_at(str(file)).targets == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "It should be a list"),
        ('{"targets": []}', "valid list"),
        ('[{"targets": ["ftp://a"]}]', "no HTTP address"),
        ("[" * 100_000, "It should be a list"),
        (json.dumps([{"targets": [f"n{n}" for n in range(6000)]}] * 2), "over 10,000"),
    ],
    ids=range(6),
)
def test_a_list_that_is_wrong_at_the_start_is_refused_with_its_cause(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "t.json").write_text(text)

    with pytest.raises(GpuvigilError, match=f"^Cannot read the targets in .*t.json: .*{cause}"):
        listed_at(str(tmp_path / "t.json"))


def test_only_one_way_of_finding_exporters_may_be_given():
    assert "only one of" in error_of("watch", "--dcgm", "a", "--dcgm-pods")


def test_a_list_over_http_is_asked_for_at_its_own_path():
    class Lister(Handler):
        def do_GET(self):
            if self.path != "/sd/":
                self.answer(301, {"Location": "/sd/"})
            else:
                self.answer(200 if self.headers["Authorization"] else 401, text='[{"targets": ["a:9400"]}]')

    with LocalServer(Lister, "/sd/") as server:
        assert listed_at(server.url.replace("://", "://me:s3cret@")).targets == [Target("http://a:9400/metrics")]
