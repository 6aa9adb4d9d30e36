"""The fleet part's results as Markdown."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.evaluation.eight_nodes import TROUBLES, Verdict
from benchmarks.evaluation.large_fleets import Blame, Incident
from benchmarks.evaluation.report import row


def report(results: Sequence[Verdict | Blame | Incident]) -> Iterator[str]:
    yield from _eight_nodes([each for each in results if isinstance(each, Verdict)])
    yield from _single_faults([each for each in results if isinstance(each, Blame)])
    yield from _shared_causes([each for each in results if isinstance(each, Incident)])


def _eight_nodes(verdicts: list[Verdict]) -> Iterator[str]:
    sources = list(dict.fromkeys(each.source for each in verdicts))
    yield "### One job on eight nodes\n"
    yield row("Exactly right, and the longest delay", *sources)
    yield row(*["---"] * (len(sources) + 1))
    for name in TROUBLES:
        cells = []
        for source in sources:
            own = [each for each in verdicts if (each.trouble, each.source) == (name, source)]
            delays = [each.delay_s for each in own if each.delay_s is not None]
            cells.append(
                f"{sum(each.is_right for each in own)}/{len(own)}" + f", {max(delays or [0]):.0f} s" * bool(delays)
            )
        yield row(name, *cells)
    yield ""
    for each in verdicts:
        if not each.is_right or len(each.alerts) > bool(TROUBLES[each.trouble].nodes):
            verdict = "Also" if each.is_right else "Wrong"
            yield f"- {verdict}: {each.trouble} ({each.source}) gave {', '.join(each.alerts) or 'nothing'}"
    yield ""


def _single_faults(blames: list[Blame]) -> Iterator[str]:
    faults = [fault for blame in blames for fault in blame.delays_s]
    delays, false = [delay for _, delay in faults if delay is not None], [each for b in blames for each in b.false]
    yield f"### Faulty nodes in {len(blames)} simulated fleets of 1,024 GPUs\n"
    yield row("Precision", "Recall", "Median delay")
    yield row(*["---"] * 3)
    shares = (f"{len(delays)}/{of} = {len(delays) / of:.3f}" for of in (len(delays) + len(false), len(faults)))
    yield row(*shares, f"{median(delays):.0f} s")
    yield ""
    for name, count in Counter(name for name, delay in faults if delay is None).items():
        yield f"- Missed: {name}" + f", {count} times" * (count > 1)
    yield from (f"- False: {each}" for each in false)
    yield ""


def _shared_causes(incidents: list[Incident]) -> Iterator[str]:
    yield "### Shared causes in simulated fleets of 1,024 GPUs\n"
    yield row("Incident", "Findings", "Counted once a node", "Alerts", "Fewer than findings", "Than once a node")
    yield row(*["---"] * 6)
    for name, findings, node_findings, alerts in incidents:
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(alerts).items())
        fewer = (f"{100 * (1 - len(alerts) / max(of, 1)):.1f} %" for of in (findings, node_findings))
        yield row(name, str(findings), str(node_findings), kinds, *fewer)
    yield ""
