"""A detector for memory that runs far hotter than its core, which suggests a bad thermal pad."""

from gpuvigil import Detector, GpuWindow, Score


class HotMemory(Detector):
    kind = "hot_memory"
    category = "hardware"
    needs = ("temperature_c", "memory_temperature_c")
    runbook = "Drain the node, and have the thermal pads on this GPU's memory checked."

    gap_c: float = 25

    def evaluate(self, gpu: GpuWindow) -> Score:
        gap = gpu.mean("memory_temperature_c") - gpu.mean("temperature_c")
        return Score(gap / self.gap_c, f"has memory {gap:.0f} °C hotter than its core", {"gap_c": gap})
