"""The routes of the public JSON API. Their docstrings appear in the OpenAPI document."""

import time
from typing import Annotated

from fastapi import APIRouter, Query, Security
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from gpuvigil.analysis.forecasts import Predictor, predictor_of
from gpuvigil.analysis.gpus import FreeGpu, GpuStatus, list_free_gpus, list_gpus
from gpuvigil.analysis.report import report
from gpuvigil.analysis.survival.groups import survival_of
from gpuvigil.dashboard.errors import Error
from gpuvigil.dashboard.parameters import (
    Cluster,
    History,
    Limit,
    MinFreeBytes,
    ModelPattern,
    OutOfRangeError,
    Since,
    Unallocated,
    Until,
    clusters_of,
)
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.answers import Figure
from gpuvigil.schemas.selection import AlertFilter, Filter
from gpuvigil.schemas.survival import Survival
from gpuvigil.schemas.units import DAY_S

# This only documents the token. The middleware checks it, for every route.
BEARER = Security(HTTPBearer(auto_error=False, description="Needed only if the server has a token."))
_ERRORS = "400: a parameter is wrong. 401: the token is missing or wrong. 403: the Host header is not a loopback name."


def api_router(tag: str) -> APIRouter:
    responses: dict[int | str, dict[str, object]] = {"4XX": {"model": Error, "description": _ERRORS}}
    return APIRouter(prefix="/api/v1", tags=[tag], dependencies=[BEARER], responses=responses)


router = api_router("Fleet")


class Alerts(BaseModel):
    alerts: list[Alert]


class Gpus(BaseModel):
    gpus: list[GpuStatus]


class FreeGpus(BaseModel):
    gpus: list[FreeGpu]


class Report(BaseModel):
    figures: list[Figure]


class Predictors(BaseModel):
    predictors: list[Predictor]


class SurvivalReport(BaseModel):
    survival: list[Survival]


@router.get("/alerts", summary="List the open alerts")
def get_alerts(store: History, wanted: Annotated[AlertFilter, Query()]) -> Alerts:
    """Within each cluster, the most severe come first, and suppressed ones last."""
    alerts = (alert for name in clusters_of(store, wanted.cluster) for alert in store.present.alerts_of(name))
    return Alerts(alerts=list(filter(wanted.takes, alerts)))


@router.get("/gpus", summary="List every GPU")
def get_gpus(store: History, wanted: Annotated[Filter, Query()]) -> Gpus:
    """Each has its health, its jobs, its latest readings and its probability of a hard fault.

    `kind` and `severity` ask for GPUs with such an open alert or unrepaired fault.
    """
    return Gpus(gpus=list_gpus(store.present, clusters_of(store, wanted.cluster), wanted))


@router.get("/gpus/free", summary="Find GPUs that are healthy and free")
def get_free_gpus(
    store: History,
    cluster: Cluster = None,
    model: ModelPattern = "*",
    min_free_bytes: MinFreeBytes = 0,
    limit: Limit = None,
    unallocated: Unallocated = True,
) -> FreeGpus:
    """Healthy means not stale, with no hardware alert of its own and no critical alert on its node.

    Those with the most free memory come first. With `unallocated=false`, those that have a job follow them.
    """
    gpus = list_free_gpus(store.present, clusters_of(store, cluster), model, min_free_bytes, unallocated=unallocated)
    return FreeGpus(gpus=gpus if limit is None else gpus[: int(limit)])


@router.get("/report", summary="Report health, cost and alerts for a period")
def get_report(store: History, cluster: Cluster = None, until: Until = None, since: Since = None) -> Report:
    """Each figure comes with that of the period before."""
    end = time.time() if until is None else until
    start = max(end - 7 * DAY_S, 0) if since is None else since
    if start > end:
        raise OutOfRangeError("since", end)
    return Report(figures=report(store, cluster, start, end))


@router.get("/predictors", summary="See how failure forecasts have turned out")
def get_predictors(store: History, cluster: Cluster = None) -> Predictors:
    """Each cluster has its own predictor, with its running precision, recall, calibration and lift."""
    names = (name for name in clusters_of(store, cluster) if name in store.present.clusters())
    return Predictors(predictors=[predictor_of(name, store.present.rankings.get(name)) for name in names])


@router.get("/survival", summary="Report survival curves, failure rates and spares")
def get_survival(store: History, cluster: Cluster = None) -> SurvivalReport:
    """From the whole history and any imported repair log, by model, slot and label. It may be 30 s old."""
    return SurvivalReport(
        survival=[survival for name in clusters_of(store, cluster) for survival in survival_of(store, name)]
    )
