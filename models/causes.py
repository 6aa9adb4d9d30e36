"""One cause gives one alert: a symptom starts no finding on a GPU that already has one for its cause."""

from gpuvigil.schemas.kinds import Kind

CAUSES: dict[Kind, frozenset[Kind]] = {
    Kind.XID: frozenset({Kind.GPU_LOST}),
    Kind.APP_FAULT: frozenset({Kind.GPU_LOST, Kind.XID}),
    Kind.SLOW_GPU: frozenset({Kind.OVERHEATING}),
    Kind.ANOMALY: frozenset(Kind) - {Kind.ANOMALY},
}


def causes_of(kind: Kind) -> frozenset[Kind]:
    return CAUSES.get(kind, frozenset())
