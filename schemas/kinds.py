"""The kinds of alert, and the words that alerts use."""

from enum import StrEnum


class Severity(StrEnum):
    """`critical` pages, `warning` is for working hours, `info` is a ticket."""

    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


class Action(StrEnum):
    WATCH = "watch"
    INSPECT = "inspect"
    CHECK_JOB = "check_job"
    RESTART_JOB = "restart_job"
    RESET_GPU = "reset_gpu"
    REBOOT = "reboot"
    REPLACE = "replace"


class Resolution(StrEnum):
    RECOVERED = "recovered"
    SUPERSEDED = "superseded"
    REPLACED = "replaced"


class Kind(StrEnum):
    category: str
    runbook: str

    def __new__(cls, name: str, category: str = "", runbook: str = "") -> "Kind":
        kind = str.__new__(cls, name)
        kind._value_ = name
        kind.category = category
        kind.runbook = runbook
        return kind

    XID = (
        "xid",
        "hardware",
        "Drain the node, save the output of nvidia-bug-report.sh, then take the alert's action. "
        "If the code returns after a reset, ask the vendor for a replacement.",
    )
    GPU_LOST = (
        "gpu_lost",
        "hardware",
        "Drain the node and save the kernel log, then power-cycle it. "
        "If the GPU drops again, reseat it and check its power and cooling, or have it replaced.",
    )
    OVERHEATING = (
        "overheating",
        "hardware",
        "Move work off the GPU or lower its power limit (nvidia-smi -pl). "
        "Then check fans, airflow or coolant flow, and the inlet temperature.",
    )
    SLOW_GPU = (
        "slow_gpu",
        "hardware",
        "Run nvidia-smi -q -d CLOCK,POWER,PERFORMANCE. Undo a forgotten clock lock (-rgc, -rac) "
        "or power limit (-pl). For a power brake, check the power supplies and their cables.",
    )
    OOM_RISK = (
        "oom_risk",
        "workload",
        "Have the job write a checkpoint now. Then look for tensors kept across steps, "
        "such as a loss stored without detaching it, or a cache with no bound.",
    )
    APP_FAULT = (
        "app_fault",
        "workload",
        "Tell the job's owner: a bad memory access or kernel is the usual cause, and compute-sanitizer "
        "finds it. Suspect the GPU only if different programs fail on it and on no other.",
    )
    ANOMALY = (
        "anomaly",
        "anomaly",
        "No named fault explains this. Compare the features in the evidence with the GPU's peers, "
        "and run dcgmi diag -r 3 when it is next free.",
    )
