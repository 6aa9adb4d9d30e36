"""The fake NVML library, which the real `pynvml` loads."""

import subprocess
from pathlib import Path

AMPERE, HOPPER, BLACKWELL = range(3)


def build(folder):
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


class FakeNvml:
    def __init__(self, library_folder, controls):
        self._controls = controls
        self.env = {"LD_LIBRARY_PATH": str(library_folder), "FAKE_NVML": str(controls)}

    def set(self, name, value=1):
        # Renamed into place, so that the library never reads half a file.
        staged = self._controls / "staged"
        staged.write_text(str(value))
        staged.rename(self._controls / name)

    def clear(self, name):
        (self._controls / name).unlink()

    def written(self, name):
        path = self._controls / name
        return list(map(int, path.read_text().split())) if path.exists() else []
