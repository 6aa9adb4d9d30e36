"""A synthetic /proc, /sys and /dev/kmsg, so that no test reads the machine that runs it."""

import itertools
import secrets
import time


class FakeHost:
    def __init__(self, root):
        self.root = root
        self._sequence = itertools.count(1)
        self.env = {
            "GPUVIGIL_HOST_ROOT": str(root),
            "GPUVIGIL_STATE_DIR": str(root / "state"),
            "GPUVIGIL_STEP_SOCKET": f"@gpuvigil-{secrets.token_hex(8)}",
            "GPUVIGIL_SOURCES_OFF": '["slurm"]',
        }
        self.write("proc/stat", "cpu  0 0 0 0 0 0 0 0 0 0")
        self.boot()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = self.root / "staged"
        staged.write_text(text)
        staged.rename(path)

    def boot(self):
        self._sequence = itertools.count(1)
        self.write("proc/sys/kernel/random/boot_id", secrets.token_hex(16))
        self.write("dev/kmsg", "")

    def log(self, *lines, priority=4, age_s=0):
        microseconds = max(round((time.monotonic() - age_s) * 1e6), 0)
        with (self.root / "dev/kmsg").open("a") as kmsg:
            kmsg.write("".join(f"{priority},{next(self._sequence)},{microseconds},-;{text}\n" for text in lines))

    def process(self, pid, cgroup, *, name="python", parent=1, title="", uid=0):
        self.write(f"proc/{pid}/cgroup", cgroup)
        self.write(f"proc/{pid}/status", f"Name:\t{name}\nPPid:\t{parent}\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")
        self.write(f"proc/{pid}/cmdline", title)
