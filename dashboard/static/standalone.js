"use strict";

const replay = JSON.parse(document.getElementById("data").textContent);
const found = replay.alerts.length + replay.left_out;
document.getElementById("page").append(
  h("h1", found ? `gpuvigil found ${plural(found, "alert")}` : "gpuvigil found no alerts"),
  h("section", replay.notes.map((text) => h("p", text)), replay.left_out > 0 && note(`The ${replay.alerts.length} most severe are shown.`)),
  ...replay.alerts.map((alert) => h("article", alertPage(alert))),
  ...(replay.scores.length ? [section("Anomaly scores, the highest first", note("The higher a score, the rarer the GPU's readings. One that stays above the threshold raises a ticket."), charts(replay.scores))] : []),
);
