"use strict";

function gpuPage(gpu) {
  const { pcie_generation: generation, pcie_width: lanes, nvlinks_up: nvlinks } = gpu.readings;
  const others = gpu.neighbours.map((index) => (index === gpu.index ? h("strong", index) : link("gpu", { node: gpu.node, gpu: index }, index)));
  const port = (each) => [each.name, each.up ? "up" : h("strong", "down"), number(each.rate_gbps, "Gb/s"), number(each.link_downed_total), number(each.symbol_errors_total)];
  const process = (each) => [each.pid, each.name ?? "–", each.job ? jobLink(each.job) : "–", number(each.memory_used_bytes && each.memory_used_bytes / GIB, "GiB")];
  return [
    h("p.tally", (!gpu.is_stale || gpu.health !== "ok") && badge(gpu.health), gpu.is_stale && badge("stale", `stale since ${when(gpu.seen_at)}`), gpu.status && h("span", gpu.status)),
    h("h1", `GPU ${gpu.index} on ${gpu.node}`),
    h("section", facts({
      Model: gpu.model,
      Jobs: withCommas(gpu.jobs.map(jobLink)),
      "This node's GPUs": h("span.picks", others),
      UUID: gpu.uuid,
      PCI: gpu.pci,
      Driver: gpu.driver,
      Labels: Object.entries(gpu.labels).map((pair) => pair.join(" ")).join(", "),
      "Hard fault in 72 h": gpu.failure_probability === null ? "No forecast" : [percent(gpu.failure_probability), gpu.is_unproven && [", ", link("failures", {}, "unproven")]],
      Risk: gpu.risk.join("; "),
    })),
    section("Alerts", alertList(gpu.alerts, "It has had none.")),
    section("History", gpu.charts.length ? charts(gpu.charts) : note("There are no readings in this range.")),
    section(
      "Links",
      facts({ PCIe: [generation && `Gen ${generation}`, lanes && `x${lanes}`].filter(Boolean).join(" "), "NVLinks up": nvlinks }),
      table(["The node's port", "State", "Rate", "Times down", "Symbol errors"], gpu.ports.map(port), "Its node reports no InfiniBand or RoCE port."),
    ),
    section("Processes", table(["PID", "Name", "Job", "Memory"], gpu.processes.map(process), "None is reported.")),
  ];
}
