import os
import secrets
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.recording import Recording
from gpuvigil.schemas.base import collect_garbage_rarely
from tests.support import kafka as real_kafka
from tests.support import nvml
from tests.support.commands import Background
from tests.support.host import FakeHost
from tests.support.inbox import Inbox

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=150)
settings.load_profile("seeded")
collect_garbage_rarely()

# The variable that tells the processes of one run where their shared files are.
RUN_FOLDER = "TEST_RUN_FOLDER"
# A test that uses one of these belongs to `make test-system`.
SYSTEM_FIXTURES = {"kafka", "shared_kafka", "browser", "traces", "slurm", "cluster", "alertmanager", "wheel"}
SLOWEST = (
    "tests/test_real_recordings",
    "tests/chaos",
    "tests/sinks",
    "tests/pipeline",
    "tests/dashboard",
    "tests/test_",
    "tests/models",
)


def pytest_addoption(parser):
    parser.addoption("--full-chaos", action="store_true", help="At length and on three brokers, as `make chaos` does.")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        folder = Path(tempfile.mkdtemp(prefix="gpuvigil-tests-"))
        os.environ[RUN_FOLDER] = str(folder)
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        config.add_cleanup(lambda: real_kafka.stop_shared(folder))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The files that take longest go first, so that no process is left with one at the end."""
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in SLOWEST])
    for item in items:
        if SYSTEM_FIXTURES.intersection(item.fixturenames) and not item.get_closest_marker("quick"):
            item.add_marker("system")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped in CI. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def traces():
    folder = os.environ.get("GPUVIGIL_TEST_DATA")
    if not folder:
        pytest.skip("needs the real recordings: set GPUVIGIL_TEST_DATA (see CONTRIBUTING.md)")
    return Path(folder, "traces").resolve()


@pytest.fixture(scope="session")
def samples(traces):
    return traces.with_name("samples")


@pytest.fixture
def read(tmp_path):
    """The records of a file with this content."""

    def read(content, name="n1.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(Recording([path], ReadOptions(**options)).records())

    return read


def _brokers(config):
    if missing := real_kafka.missing_tools():
        pytest.skip(f"the broker tests need Java 17, Maven and OpenSSL; missing: {', '.join(missing)}")
    return 3 if config.getoption("--full-chaos") else 1


@pytest.fixture(scope="session")
def shared_kafka(pytestconfig):
    return real_kafka.shared(Path(os.environ[RUN_FOLDER]), _brokers(pytestconfig))


@pytest.fixture
def kafka(request, tmp_path_factory):
    """A test that is marked `stops_kafka` gets one of its own."""
    if not request.node.get_closest_marker("stops_kafka"):
        yield request.getfixturevalue("shared_kafka")
        return
    own = real_kafka.Kafka(tmp_path_factory.mktemp("kafka"), _brokers(request.config))
    try:
        own.start()
        yield own
    finally:
        own.kill()


@pytest.fixture
def prefix():
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def pipeline(kafka, prefix, tmp_path):
    """The environment of commands that share a fresh set of topics."""
    return {
        "GPUVIGIL_BROKERS": kafka.plain,
        "GPUVIGIL_TOPIC_PREFIX": prefix,
        "GPUVIGIL_STATE_DIR": tmp_path / "state",
        "GPUVIGIL_PARTITIONS": 3,
        "GPUVIGIL_CHECKPOINT_INTERVAL_S": 0.5,
        "GPUVIGIL_SESSION_TIMEOUT_S": 6,
        # The machine that runs the tests may have just booted.
        "GPUVIGIL_BOOT_GRACE_S": 0,
    }


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the fake NVML library needs a C compiler")
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def host(tmp_path_factory):
    return FakeHost(tmp_path_factory.mktemp("host"))


@pytest.fixture
def fake_nvml(nvml_library, host, tmp_path_factory):
    fake = nvml.FakeNvml(nvml_library, tmp_path_factory.mktemp("controls"))
    fake.env |= host.env
    return fake


@pytest.fixture
def collect(start, fake_nvml):
    """Starts a collector on the fake node, and waits for its first record."""

    def collect(**env):
        command = start("collect", "--stdout", "--interval", 0.05, env=fake_nvml.env | env)
        command.wait_for(command.records)
        return command

    return collect


@pytest.fixture
def inbox():
    with Inbox() as server:
        yield server


@pytest.fixture
def start(tmp_path_factory):
    """Starts a command in the background, and ends it with the test."""
    started = []

    def start(*arguments, **options):
        started.append(Background(tmp_path_factory.mktemp("command"), arguments, **options))
        return started[-1]

    yield start
    for command in started:
        command.kill()
