"""The routes from which the pages' scripts fetch their data."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from gpuvigil.dashboard.database import as_json
from gpuvigil.dashboard.pages.alert import alert_page, find_alert
from gpuvigil.dashboard.pages.capacity import capacity_page
from gpuvigil.dashboard.pages.common import View
from gpuvigil.dashboard.pages.failures import failures_page
from gpuvigil.dashboard.pages.fleet import fleet_page, freshness
from gpuvigil.dashboard.pages.gpu import gpu_page
from gpuvigil.dashboard.pages.job import job_page
from gpuvigil.dashboard.parameters import Cluster, GpuIndex, History, Span
from gpuvigil.dashboard.rows import Row

router = APIRouter(prefix="/page", include_in_schema=False)


def _view(store: History, cluster: Cluster = None, span: Span = 0) -> View:
    """The default is the cluster with the most nodes."""
    present = store.present
    cluster = cluster or max(present.clusters(), key=lambda name: len(present.nodes_of(name)), default="default")
    return View(store, cluster, span or None)


RequestedView = Annotated[View, Depends(_view)]


@router.get("/fleet")
def get_fleet(view: RequestedView) -> Response:
    return _response(view, fleet_page(view))


@router.get("/alert")
def get_alert(store: History, alert_id: Annotated[str, Query(alias="id")], span: Span = 0) -> Response:
    alert = find_alert(store, alert_id)
    view = _view(store, alert.cluster, span)
    return _response(view, alert_page(view, alert))


@router.get("/gpu")
def get_gpu(view: RequestedView, node: str, gpu: GpuIndex) -> Response:
    return _response(view, gpu_page(view, node, int(gpu)))


@router.get("/job")
def get_job(view: RequestedView, job: str) -> Response:
    return _response(view, job_page(view, job))


@router.get("/capacity")
def get_capacity(view: RequestedView) -> Response:
    return _response(view, capacity_page(view))


@router.get("/failures")
def get_failures(view: RequestedView) -> Response:
    return _response(view, failures_page(view))


def _response(view: View, page: Row) -> Response:
    """Adds what the header and the banner of every page show."""
    present = view.store.present
    body = {
        "cluster": view.cluster,
        "clusters": [{"name": name, "alerts": len(present.alerts_of(name))} for name in present.clusters()],
        "currency": view.store.settings.currency,
        "freshness": freshness(view),
        "page": page,
    }
    return Response(as_json(body), media_type="application/json")
