import resource

from tests.support.commands import PATIENCE_S, run
from tests.support.metrics import Metrics


def test_serve_says_that_the_disk_is_full_and_loses_nothing(start, pipeline):
    start("process", env=pipeline).wait_for_log("Processing")
    cramped = start("serve", "--port", 0, env=pipeline)
    cramped.wait_for_log("The dashboard is at")
    resource.prlimit(cramped.process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    run("simulate", "--gpus", 16, "--seconds", 300, "--no-faults", env=pipeline)

    assert cramped.process.wait(PATIENCE_S) == 1
    assert cramped.stderr.splitlines()[-1].startswith("error: Cannot write the history")
    assert "Traceback" not in cramped.stderr

    roomy = start("serve", "--port", 0, env=pipeline)
    roomy.wait_for(lambda: len(Metrics(roomy).all("gpu_health")) == 16)
    assert Metrics(roomy, "gpus=false").all("gpu_health") == Metrics(roomy, "cluster=other").all("gpu_health") == []
