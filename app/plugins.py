"""Finds the detectors of other installed packages, by their entry points."""

import logging
from importlib.metadata import EntryPoint, entry_points

from gpuvigil.models.detectors.api import Detector
from gpuvigil.models.detectors.node.plugin import Plugin, describe
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.settings import ENTRY_POINT_GROUP, AnomalySettings, DetectionSettings

log = logging.getLogger(__name__)


def load_detectors(settings: DetectionSettings) -> Registry:
    """A plugin that cannot be loaded is reported as blind, so that a bad install does not stop all detection."""
    plugins, broken = [], {}
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name):
        try:
            plugins.append(_load(entry_point))
        except Exception as error:
            broken[entry_point.name] = f"could not be loaded: it {describe(error)}"
            log.warning("The detector %s %s", entry_point.name, broken[entry_point.name])
    return Registry(settings, plugins, broken)


def load_node_detectors(settings: DetectionSettings) -> Registry:
    """For a GPU node, which may have neither River nor the site's anomaly model. A few samples need neither."""
    return load_detectors(settings.model_copy(update={"anomaly": AnomalySettings()}))


def _load(entry_point: EntryPoint) -> Plugin:
    detector = entry_point.load()
    if not (isinstance(detector, type) and issubclass(detector, Detector)):
        raise TypeError(f"{entry_point.value} is no subclass of gpuvigil.Detector")
    if detector.kind != entry_point.name:
        raise ValueError(f"its kind is {detector.kind}, and its entry point must have that name")
    return Plugin(detector)
