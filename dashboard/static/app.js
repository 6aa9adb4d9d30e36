// Shows the page that the address names, and refreshes it.
"use strict";

const PAGES = { fleet: fleetPage, alert: alertPage, gpu: gpuPage, job: jobPage, capacity: capacityPage, failures: failuresPage };
const IN_MENU = ["fleet", "capacity", "failures"];
const REFRESH_MS = 5000;
const byId = (id) => document.getElementById(id);
let [turn, timer, shown, cluster] = [0, null, null, null];

function place() {
  const [name, query] = location.hash.slice(1).split("?");
  return { name: Object.hasOwn(PAGES, name) ? name : "fleet", query: Object.fromEntries(new URLSearchParams(query)) };
}

addressOf = (page, parameters) => {
  const all = Object.entries({ cluster, span: place().query.span, ...parameters });
  return `#${page}?${new URLSearchParams(all.filter(([, value]) => value || value === 0))}`;
};

async function refresh() {
  const [{ name, query }, mine, began] = [place(), ++turn, Date.now()];
  clearTimeout(timer);
  try {
    const response = await fetch(`page/${name}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(20000) });
    const text = await response.text();
    if (mine === turn && text !== shown) show(name, query, JSON.parse(text));
    if (mine === turn) shown = text;
  } catch (error) {
    console.warn(error);
    if (mine === turn) warn("The server does not answer. What is shown is out of date.");
    shown = null;
  }
  // A slow page is refreshed less often.
  if (mine === turn) timer = setTimeout(() => document.hidden || refresh(), Math.max(REFRESH_MS, 10 * Math.min(Date.now() - began, 3000)));
}

function show(name, query, answer) {
  forgetCharts();
  byId("span").value = query.span ?? "";
  if (answer.error) {
    warn(null);
    byId("page").replaceChildren(h("h1", answer.error), link("fleet", {}, "Back to the fleet"));
    return;
  }
  const { freshness, clusters } = answer;
  cluster = answer.cluster;
  byId("cluster").replaceChildren(...clusters.map((each) => new Option(each.name, each.name, false, each.name === cluster)));
  byId("cluster").hidden = clusters.length < 2;
  for (const page of IN_MENU) byId(`to-${page}`).href = addressOf(page, {});
  warn(staleness(freshness));
  const lists = () => [...document.querySelectorAll(".scrolls, .alerts")];
  const scrolled = shown ? lists().map((list) => [list.scrollLeft, list.scrollTop]) : [];
  byId("page").replaceChildren(h("div", PAGES[name](answer.page, answer)));
  lists().forEach((list, at) => list.scrollTo(...(scrolled[at] ?? [0, 0])));
  byId("footer").textContent = freshness.newest ? `Cluster ${cluster}${freshness.is_recording ? ", a recording" : ""}. Data until ${when(freshness.newest)}.` : "";
  document.title = `${document.querySelector("h1").textContent.slice(0, 80)} · gpuvigil`;
}

function staleness({ is_stale: isStale, is_recording: isRecording, newest, heartbeat_is_late: isLate, heartbeat_at: beatAt }) {
  if (isStale) return `Stale: ${isRecording ? "this recording has ended, and " : ""}the newest data is of ${when(newest)}.`;
  if (isLate) return `${beatAt ? `The pipeline's last heartbeat was at ${when(beatAt)}` : "No heartbeat has come yet"}, so alerts may be missing.`;
  return null;
}

function warn(text) {
  byId("banner").textContent = text ?? "";
  document.body.classList.toggle("out-of-date", Boolean(text));
}

byId("span").onchange = (event) => (location.hash = addressOf(place().name, { ...place().query, span: event.target.value }));
byId("cluster").onchange = (event) => (location.hash = addressOf(IN_MENU.includes(place().name) ? place().name : "fleet", { cluster: event.target.value }));
addEventListener("hashchange", () => ((shown = null), scrollTo(0, 0), refresh()));
addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
