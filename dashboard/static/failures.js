// Spares, failure rates and survival curves. Curves differ in dash as well as in colour.
"use strict";

const NOT_ENOUGH = "not enough data";
const SOURCES = { history: "the history", repair_log: "the repair log" };

function failuresPage({ forecasts, predictor, survival }) {
  return [
    h("h1", "Failures"),
    forecastSection(forecasts, predictor),
    trackRecordSection(predictor),
    survival.map(survivalSections),
    !survival.length && section("Survival", note("No time in service is on record yet. A repair log can be imported with gpuvigil import-repairs.")),
  ];
}

function survivalSections({ unit, time, sources, all, factors, spares }) {
  const noun = unit === "gpu" ? "GPU" : "node";
  const spare = (each) => [each.model ?? "All", number(each.in_service), sparesToExpect(each), `${plural(each.replaced, "replacement")} in ${duration(each.days * 86400)}`];
  const figures = (title, groups) => {
    const isCompared = groups.length > 1;
    const row = (group) => [group.name, group.rate ? interval(group.rate) : NOT_ENOUGH, ...(isCompared ? [comparison(group.ratio)] : []), number(group.faults), number(group.units), number(+group.years.toFixed(2))];
    const headings = [title, "Faults in 100 years", ...(isCompared ? ["Against all, same age"] : []), "Faults", `${noun}s`, "Years"];
    return h("div.survival", curveChart(groups), table(headings, groups.map(row)));
  };
  const basis = `From ${sources.map((each) => SOURCES[each]).join(" and ")}, until ${time.slice(0, 10)}, whatever the time range. Brackets and bands are 95 % intervals.`;
  return [
    section(`Spare ${noun}s for the next 90 days`, note(basis), table(["Model", "In service", "To expect", "Rests on"], spares.map(spare))),
    section(`Survival of all ${noun}s`, figures("", [all])),
    ...factors.map(({ name, groups, more_groups: more }) => section(`${unit === "gpu" ? "GPUs" : "Nodes"} by ${name}`, figures(name, groups), more > 0 && note(`And ${number(more)} more.`))),
  ];
}

function sparesToExpect({ expected, low, high }) {
  if (high === null) return NOT_ENOUGH;
  return expected === null ? `at most ${number(high)}` : interval({ value: expected, low, high });
}

function interval(estimate) {
  if (!estimate) return "–";
  const { value, low, high } = estimate;
  return value ? [`${number(value)} `, h("span.note", `(${number(low)}\u00a0to\u00a0${number(high)})`)] : `at most ${number(high)}`;
}

const comparison = (ratio) => (ratio?.low > 1 ? h("strong", interval(ratio)) : interval(ratio));

function curveChart(groups) {
  const shown = groups.filter((group) => group.curve.length > 1);
  if (!shown.length) return note("There is not enough data for a curve.");
  const days = [...new Set(shown.flatMap((group) => group.curve.map((point) => point.age_days)))].sort((a, b) => a - b);
  const [perDay, unit] = days.at(-1) >= 3 ? [1, "days"] : days.at(-1) >= 0.125 ? [24, "hours"] : [1440, "minutes"];
  const lines = shown.flatMap((group, place) => {
    const points = new Map(group.curve.map((point) => [point.age_days, point]));
    const values = (part) => days.map((age) => (points.has(age) ? 100 * points.get(age)[part] : null));
    return ["value", "high", "low"].map((part) => ({ label: group.name, place, part, values: values(part) }));
  });
  const spec = { title: "No hard fault yet", unit: `%, by ${unit} in service`, times: days.map((age) => age * perDay), lines };
  return chart(spec, 240, curveOptions);
}

function curveOptions({ lines }) {
  const axis = { stroke: "#566070", grid: { stroke: "#edf0f3", width: 1 }, ticks: { show: false } };
  const series = ({ label, place, part }) => {
    const style = part === "value" ? lineStyle(place) : ROLES[part];
    return { label, points: { show: false }, value: (_, value) => (value === null ? "" : `${value.toFixed(1)}\u00a0%`), ...style };
  };
  return {
    scales: { x: { time: false }, y: { range: (_, least) => [Math.max(least - (100 - least) / 20 - 0.01, 0), 100] } },
    legend: { markers: { dash: (plot, at) => (plot.series[at].dash?.length ? (plot.series[at].dash[0] > 4 ? "dashed" : "dotted") : "solid") } },
    cursor: { drag: { x: false }, y: false },
    axes: [{ ...axis, size: 30 }, { ...axis, size: 50 }],
    series: [{ label: "Age", class: "edge" }, ...lines.map(series)],
    bands: lines.flatMap((line, at) => (line.part === "high" ? [{ series: [at + 1, at + 2], fill: `${LINE_COLOURS[line.place]}${lines.length > 12 ? "0d" : "1f"}` }] : [])),
  };
}
