"""Array helpers. NaN means "no value" throughout, and the last axis is the one reduced.

Reducing a contiguous last axis gives the same bits however many nodes share the array. Alerts do not
depend on how the log is batched only because of that.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def _pack(array: Floats) -> tuple[tuple[int, ...], bytes]:
    return array.shape, array.astype("<f8", copy=False).tobytes()


def _unpack(packed: Any) -> Floats:
    shape, data = packed
    return np.frombuffer(data, "<f8").reshape(shape).copy()


StoredFloats = Annotated[Floats, PlainValidator(_unpack), PlainSerializer(_pack)]
# Three significant digits, in a quarter of the space.
StoredHalves = Annotated[
    NDArray[np.float16],
    PlainValidator(lambda packed: np.frombuffer(packed[1], "<f2").reshape(packed[0])),
    PlainSerializer(lambda array: (array.shape, array.astype("<f2").tobytes())),
]


def known(values: Floats) -> Mask:
    return ~np.isnan(values)


def only(mask: Mask, values: Floats | float) -> Floats:
    return np.where(mask, values, np.nan)


def otherwise(values: Floats, fallback: Floats | float) -> Floats:
    return np.where(np.isnan(values), fallback, values)


def mean(values: Floats) -> Floats:
    present = known(values)
    result: Floats = np.where(present, values, 0).sum(-1) / present.sum(-1)
    return result


def any_of(mask: Mask, axis: int | tuple[int, ...] = -1) -> Mask:
    return np.asarray(mask.any(axis))


def highest(values: Floats) -> Floats:
    result: Floats = np.fmax.reduce(values, -1)
    return result


def lowest(values: Floats) -> Floats:
    result: Floats = np.fmin.reduce(values, -1)
    return result


def centred(values: Floats) -> Floats:
    return values - mean(values)[..., None]


def spread(values: Floats) -> Floats:
    """The standard deviation."""
    return np.sqrt(mean(centred(values) ** 2))


def standard_error(values: Floats) -> Floats:
    """Of their mean, if they are independent."""
    result: Floats = spread(values) / np.sqrt(known(values).sum(-1) - 1)
    return result


def slope(values: Floats, times: Floats) -> Floats:
    """The least-squares change per unit of time."""
    offsets = centred(only(known(values), times))
    return mean(offsets * centred(values)) / mean(offsets**2)


def quantile(values: Floats, share: float) -> Floats:
    """Linear between neighbours, like `np.nanquantile` but many times faster on small rows."""
    width = values.shape[-1]
    ordered = np.sort(values, -1).ravel()
    position = share * np.maximum(np.add.reduce(known(values), -1) - 1, 0)
    starts = np.arange(0, ordered.size, width).reshape(position.shape)
    below, above = ordered[starts + position.astype(int)], ordered[starts + np.ceil(position).astype(int)]
    result: Floats = below + (above - below) * (position % 1)
    return result


def of_peers(peers: Mask, values: Floats, share: float = 0.5) -> Floats:
    """For each GPU, a quantile of its peers' values. `peers[node, a, b]` says that b is a peer of a."""
    return quantile(only(peers, values[:, None, :]), share)


def ratios(values: Floats) -> Floats:
    """`result[node, a, b]` is b's value as a multiple of a's."""
    return values[:, None, :] / values[:, :, None]


def ewma(average: Floats, value: Floats, weight: Floats | float) -> Floats:
    """One step of an exponential average, which starts at its first value and skips missing ones."""
    return otherwise(otherwise(average + np.minimum(weight, 1) * (value - average), value), average)
