"use strict";

function fleetPage(fleet, { freshness, cluster, clusters }) {
  const elsewhere = clusters.filter((each) => each.name !== cluster && each.alerts);
  const risk = (each) => [subjectLink(each.subject), number(each.score), percent(each.probability), each.reasons.join("; ")];
  return [
    verdict(fleet, freshness),
    elsewhere.length > 0 && note("Open alerts in other clusters: ", withCommas(elsewhere.map(({ name, alerts }) => link("fleet", { cluster: name }, `${name} (${alerts})`)))),
    fleet.alerts.length > 0 && section("Open alerts", alertList(fleet.alerts), fleet.more_alerts > 0 && note(`And ${number(fleet.more_alerts)} more.`)),
    fleet.gpus > 0 && section("Every GPU", heatMap(fleet.racks)),
    section("Riskiest GPUs", table(["GPU", "Score", "Hard fault in 72 h", "Why"], (fleet.risks ?? []).map(risk), fleet.risks ? "No GPU's history shows a raised risk." : "The first ranking comes within five minutes."), fleet.risks?.length > 0 && note(fleet.predictor, " ", link("failures", {}, "More on failures"))),
    section("Resolved lately", alertList(fleet.resolved, "None in this range.")),
  ];
}

// Stale or missing data is never shown as healthy.
function verdict({ gpus, stale_gpus: stale, faulty_gpus: faulty, open }, freshness) {
  let [state, text] = ["ok", `All ${plural(gpus, "GPU")} are all right`];
  if (open.critical) [state, text] = ["critical", `${plural(open.critical, "critical alert")}: act now`];
  else if (open.warning) [state, text] = ["warning", `${plural(open.warning, "warning")}, nothing critical`];
  else if (faulty && stale < gpus) [state, text] = ["warning", `${plural(faulty, "faulty GPU")}, with alerts suppressed or closed`];
  else if (!gpus) [state, text] = ["stale", "No GPU has reported yet"];
  else if (stale) [state, text] = ["stale", `No recent data from ${number(stale)} of ${plural(gpus, "GPU")}`];
  else if (freshness.heartbeat_is_late) [state, text] = ["stale", "Alerts may be missing"];
  else if (gpus === 1) text = "The GPU is all right";
  const counts = ["critical", "warning", "info"].map((name) => (open[name] ? badge(name, `${number(open[name])} ${name}`) : h("span", `0 ${name}`)));
  const tally = h("p.tally", counts, h("span", plural(gpus, "GPU")), stale > 0 && badge("stale", `${number(stale)} stale`));
  return h(`div.verdict.${state}`, h("b", MARKS[state]), h("div", h("h1", text), tally));
}
