from hot_memory import HotMemory

from gpuvigil import check_detector


def test_it_passes_the_shared_checks():
    sound = {"temperature_c": 60, "memory_temperature_c": 68}
    check_detector(HotMemory(), sound=sound, faulty={"memory_temperature_c": 90})
