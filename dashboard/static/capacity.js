"use strict";

const USES = ["used", "starved", "idle"];

const money = (amount, currency) => `${amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 })}\u00a0${currency}`;

function costFacts(cost, currency) {
  const split = (amounts, show) => [h("strong", show(amounts.total)), note(USES.map((use) => `${show(amounts[use])} ${use}`).join(", "))];
  const unpriced = cost.unpriced_gpu_hours > 0 && note(`${number(cost.unpriced_gpu_hours)} GPU-hours have no price in gpu_hour_prices.`);
  return {
    "GPU-hours": split(cost.gpu_hours, number),
    Energy: split(cost.energy_kwh, (amount) => number(amount, "kWh")),
    Cost: [cost.money && split(cost.money, (amount) => money(amount, currency)), unpriced],
  };
}

function capacityPage(capacity, { currency }) {
  const spenders = (title, costs, named) => {
    const row = ({ name, gpu_hours: hours, energy_kwh: energy, money: paid }) => [
      named(name),
      bar(USES.map((use) => [use, (100 * hours[use]) / hours.total]), number(hours.total)),
      ...USES.map((use) => [number(hours[use], "h"), note(number(energy[use], "kWh")), paid && note(money(paid[use], currency))]),
      number(energy.total, "kWh"),
      paid ? money(paid.total, currency) : "–",
    ];
    const headings = [title, "GPU-hours", ...USES.map((use) => [h(`i.swatch.${use}`), ` ${use}`]), "Energy", "Cost"];
    return section(`By ${title.toLowerCase()}`, table(headings, costs.map(row), "Nothing in this range."));
  };
  const model = ({ model: name, gpus, gpu_days: days, kinds }) => {
    const faults = Object.values(kinds).reduce((sum, count) => sum + count, 0);
    const which = Object.entries(kinds).map(([kind, count]) => `${count} ${kind}`).join(", ");
    return [name ?? "Unknown", number(gpus), number(days), number(faults), days >= 100 ? number((1000 * faults) / days) : "too early", which];
  };
  return [
    h("h1", "Capacity"),
    h("section", facts(costFacts(capacity.total, currency))),
    section("Trend", charts([...capacity.charts, ...(capacity.projection ? [capacity.projection.chart] : [])]), note(outlook(capacity.projection))),
    section("Faults by model", table(["Model", "GPUs", "GPU-days", "Faults", "Per 1,000 GPU-days", "Kinds"], capacity.models.map(model), "Nothing in this range.")),
    spenders("User", capacity.users, (name) => name ?? "No user known"),
    spenders("Job", capacity.jobs, (name) => (name === null ? "No job" : jobLink(name))),
  ];
}

function outlook(projection) {
  if (!projection) return "A projection needs a week of history.";
  const { points_per_week: pace, projected_pct: later, full_in_days: days } = projection;
  const full = days === null ? "" : days < 1 ? " It is at 90 % already." : ` It would reach 90 % in ${plural(Math.round(days), "day")}.`;
  return `Utilisation ${pace < 0 ? "falls" : "rises"} by ${number(Math.abs(pace))} points a week, and would be ${number(later, "%")} in four weeks.${full}`;
}
