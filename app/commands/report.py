import csv
import json
import sys
from collections.abc import Sequence
from contextlib import closing
from itertools import groupby
from typing import TYPE_CHECKING, Annotated
from urllib.parse import parse_qs, urlencode

from rich.table import Column, Table
from rich.text import Text
from typer import Option

from gpuvigil.commands import options
from gpuvigil.commands.recorded import period, read_options
from gpuvigil.commands.serve import address_file, token_of
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import say, stdout_console
from gpuvigil.logs import printable
from gpuvigil.schemas.errors import GpuvigilError, InputError

if TYPE_CHECKING:
    from gpuvigil.dashboard.report import Figure

COST_ROWS_SHOWN = 10
_SPENDING = ("gpu_hours", "gpu_hours_idle", "gpu_hours_starved", "energy_kwh", "money")
_COLUMNS = {"alerts": ("fired", "marked_false"), "user": _SPENDING, "job": _SPENDING, "model": _SPENDING}


def report(
    since: Annotated[str, Option(metavar="TIME", help="The period's start, as 30d or a date.")] = "7d",
    until: Annotated[str | None, Option(metavar="TIME", help="Its end. Default: now.")] = None,
    cluster: Annotated[str | None, Option(metavar="NAME", help="Default: each.")] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, a figure a line.")] = False,
    as_json: options.Json = False,
    url: Annotated[str | None, Option("--url", metavar="URL", help="Ask this `gpuvigil serve` instead.")] = None,
    history: options.History = None,
    zone: options.Zone = "UTC",
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Print health, cost and alerts for a period, against the period before, from the history that `serve` keeps."""
    if as_csv and as_json:
        raise InputError("Pass --csv or --json, not both.")
    settings = load_settings(config, topic_prefix=topic_prefix, history_file=history)
    start, end = period(since, until, read_options(cluster=None, node=None, zone=zone, date_order=None))
    figures = _fetch(url, settings, cluster, start, end) if url else _read(settings, cluster, start, end)
    if not any(figure.value or figure.previous for figure in figures):
        say(f"The history has nothing {f'of cluster {cluster} ' * bool(cluster)}from that time. Try another --since.")
    if as_json:
        sys.stdout.buffer.writelines(figure.encode() + b"\n" for figure in figures)
    elif as_csv:
        _print_csv(figures)
    else:
        _print_tables(figures, settings.currency)


def _read(settings: Settings, cluster: str | None, start: float, end: float) -> list["Figure"]:
    from gpuvigil.dashboard import report
    from gpuvigil.dashboard.database import Database, InUseError
    from gpuvigil.dashboard.store import Store

    if not settings.history_path.exists():
        raise InputError(f"There is no history at {settings.history_path}. `gpuvigil serve` keeps it; or pass --url.")
    try:
        with closing(Database.open(settings.history_path, read_only=True)) as database:
            return report.report(Store(database, settings), cluster, start, end)
    except InUseError:
        if not address_file(settings).exists():
            raise
        return _fetch(address_file(settings).read_text(), settings, cluster, start, end)


def _fetch(login_url: str, settings: Settings, cluster: str | None, start: float, end: float) -> list["Figure"]:
    from gpuvigil.dashboard.report import Figure
    from gpuvigil.sinks.http import Http

    url, _, given = login_url.partition("?")
    token = parse_qs(given).get("token", [token_of(settings)])[0]
    query = urlencode({"since": start, "until": end} | ({"cluster": cluster} if cluster else {}))
    server, headers = Http("--url", url, timeout_s=300), {"Authorization": f"Bearer {token}"} if token else {}
    try:
        answer = json.loads(server.request("GET", f"/api/v1/report?{query}", headers=headers))
        return [Figure.model_validate(each) for each in answer["figures"]]
    except GpuvigilError as error:
        raise GpuvigilError(f"Cannot ask `gpuvigil serve`: {error}.") from None
    except (ValueError, KeyError, TypeError):
        raise GpuvigilError("What answers at that address is not `gpuvigil serve`. Check --url.") from None


def _print_csv(figures: Sequence["Figure"]) -> None:
    fields = ("cluster", "start", "end", "section", "name", "measure", "value", "previous")
    writer = csv.writer(sys.stdout)
    writer.writerow(fields)
    for figure in figures:
        plain = figure.model_dump(mode="json")
        writer.writerow(_as_text(plain[name]) for name in fields)


def _as_text(cell: object) -> object:
    """Escapes a name that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    return f"'{printable(cell)}" if cell.lstrip().startswith(("=", "+", "-", "@")) else printable(cell)


def _print_tables(figures: Sequence["Figure"], currency: str) -> None:
    console = stdout_console()
    for cluster, grouped in groupby(figures, lambda figure: figure.cluster):
        own = list(grouped)
        span = f"{own[0].start:%Y-%m-%d %H:%M} to {own[0].end:%Y-%m-%d %H:%M} UTC"
        console.print(Text(printable(f"Cluster {cluster}, {span}. In brackets: the period before."), "bold"))
        for section, members in groupby(own, lambda figure: figure.section):
            console.print("", _table(section, list(members), currency), sep="")
        console.print()


def _table(section: str, figures: Sequence["Figure"], currency: str) -> Table:
    def heading(measure: str) -> str:
        words = measure.replace("_", " ").replace("money", f"cost, {currency}").replace(" kwh", ", kWh")
        return printable(
            words.replace("gpu hours", "GPU-hours")
            .replace("gpus", "GPUs")
            .replace(" pct", ", %")
            .replace("ture c", "ture, °C")
        )

    def table(*headings: str) -> Table:
        numbers = (Column(Text(each), justify="right") for each in headings)
        return Table(Column(section.capitalize()), *numbers, box=None, pad_edge=False)

    if section not in _COLUMNS:
        whole = table("")
        for figure in figures:
            whole.add_row(Text(heading(figure.measure)), _compared(figure))
        return whole
    by_name: dict[str, dict[str, Figure]] = {}
    for figure in figures:
        by_name.setdefault(figure.name, {})[figure.measure] = figure
    listed, shown = table(*map(heading, _COLUMNS[section])), None if section == "alerts" else COST_ROWS_SHOWN
    for name, measures in [*by_name.items()][:shown]:
        label = printable(name) or ("all" if section == "alerts" else "(none)")
        listed.add_row(Text(label), *(_compared(measures[each]) for each in _COLUMNS[section]))
    if shown and len(by_name) > shown:
        listed.add_row(f"{len(by_name) - shown:,} more in --csv")
    return listed


def _compared(figure: "Figure") -> str:
    def shown(value: float | None) -> str:
        digits = 2 if figure.measure.startswith("money") else 1 if value and value % 1 and value < 1000 else 0
        return "-" if value is None else f"{value:,.{digits}f}"

    return f"{shown(figure.value)} ({shown(figure.previous)})"
