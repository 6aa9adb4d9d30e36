"use strict";

function alertPage(alert) {
  const [main, ...others] = alert.charts;
  const ending = alert.state === "resolved" && `${when(alert.time)}, ${words(alert.resolution ?? "")}`;
  const evidence = Object.entries(alert.evidence).map(([name, value]) => [name, Array.isArray(value) ? value.join(", ") : value.toLocaleString("en")]);
  return [
    h("p.tally", stateOf(alert), h("span", alert.kind), alert.suppressed && h("span", "suppressed")),
    h("h1", alert.summary),
    h("div.advice", h("strong", `What to do: ${words(alert.action)}. `), alert.runbook),
    main ? h("section", chart(main, 290), charts(others), note("Times are UTC. The grey band holds the middle 80 % of the peers.")) : note("There are no readings from that time."),
    section(
      "Details",
      facts({
        Concerns: [withCommas(alert.subjects.map(subjectLink)), alert.more_subjects > 0 && ` and ${number(alert.more_subjects)} more`],
        Jobs: withCommas(alert.jobs.map(jobLink)),
        Users: alert.users.join(", "),
        Onset: when(alert.started_at),
        Resolved: ending || null,
        "Merged into": alert.merged_into && link("alert", { id: alert.merged_into }, alert.merged_into),
        Cluster: alert.cluster,
        "If it is wrong": addressOf && alert.state === "firing" ? h("code", `gpuvigil resolve ${alert.id} --false`) : null,
      }),
    ),
    section(
      "History",
      table(["Time", "What", "Who", "Why"], alert.history.map((step) => [when(step.time), words(step.action), step.by ?? "", step.reason])),
      addressOf && operationButtons(alert),
    ),
    evidence.length > 0 && section("Evidence", facts(Object.fromEntries(evidence))),
  ];
}
