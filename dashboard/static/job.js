"use strict";

function jobPage(job, { currency }) {
  const gpu = (each) => [subjectLink(each), bar([["used", each.utilization]], number(each.utilization, "%")), bar([["starved", each.memory]], number(each.memory, "%"))];
  const straggler = (each) => [subjectLink({ node: each.node, gpu: null }), number(each.compute_s, "s"), number(each.usual_s, "s")];
  const unreported = "To tell, it must run on several nodes and report its time in collectives with report_step.";
  return [
    h("h1", `Job ${job.job}`),
    h("section", facts({
      User: job.owner,
      GPUs: number(job.gpu_count),
      "Run time": duration(job.seen_at - job.started_at),
      "First seen": when(job.started_at),
      "Last seen": when(job.seen_at),
      ...costFacts(job.cost, currency),
    })),
    job.alerts.length > 0 && section("Alerts", alertList(job.alerts)),
    section("Progress", charts(job.charts), job.charts.length < 2 && note("Throughput, step time and loss show for jobs that call report_step.")),
    section("Stragglers", table(["Node", "Computes for", "The others"], (job.stragglers ?? []).map(straggler), job.stragglers ? "No node keeps the others waiting." : unreported)),
    section("Its GPUs, the least busy first", table(["GPU", "Utilisation", "Memory"], job.gpus.map(gpu), "None in this range.")),
  ];
}
