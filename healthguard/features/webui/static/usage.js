// The usage view: a row for each team over a period, and the running jobs that have an MFU.

import { ask } from "./api.js";
import { amount, card, clock, count, fill, h, offer, span } from "./dom.js";

const PERIODS = [["1d", "Last day"], ["7d", "Last 7 days"], ["30d", "Last 30 days"], ["365d", "Last year"]];
let period = "7d";

const name = (team) => team ?? h("span.muted", "(no team)");
const COLUMNS = [
  ["Owned", (one) => amount(one.owned)],
  ["Allocated", (one) => amount(one.allocated)],
  ["Effective", (one) => amount(one.effective)],
  ["Measured", (one) => amount(one.measured, "ratio")],
  ["Stranded GPU-hours", (one) => amount(one.stranded_gpu_hours)],
  ["GPU-hours lost to faults", (one) => amount(one.lost_gpu_hours)],
  ["MFU", (one) => amount(one.mfu, "ratio")],
  ["Pending now", (one) => [one.at_quota && h("span.chip", "at quota"), count(one.pending)]],
];
const JOB_COLUMNS = [["Team", (job) => name(job.team)], ["GPUs", (job) => count(job.gpus)], ["MFU", (job) => amount(job.mfu, "ratio")]];

const table = (title, heading, columns, rows) =>
  h("div.wide", h("table",
    h("thead", h("tr", h("th", title), columns.map(([text]) => h("th.number", text)))),
    h("tbody", rows.map((row) => h("tr", h("th", { scope: "row" }, heading(row)), columns.map(([, cell]) => h("td.number", cell(row))))))));

export function usageView(refresh) {
  const onchange = (event) => {
    period = event.target.value;
    refresh();
  };
  const [periods, covered, body] = [h("select", { id: "period", onchange }), h("span.muted"), h("div.stack")];
  offer(periods, PERIODS, period);
  document.title = "Usage · healthguard";

  async function load() {
    const [usage, { controller }] = await Promise.all([ask(`v1/usage?from=${period}`), ask("v1/session")]);
    return { usage, controller };
  }

  function show({ usage }) {
    const share = amount(Math.min(1, usage.covered_seconds / (usage.to - usage.from)), "ratio");
    fill(covered, `Since ${clock(usage.from, usage.to)}, of which ${span(usage.covered_seconds)} (${share}) is covered`);
    fill(body,
      card("Teams",
        usage.teams.length ? table("Team", (one) => name(one.team), COLUMNS, usage.teams) : h("p", "No usage is on record."),
        h("p.muted", "Allocated and effective (the sum of SM activity) are average GPUs over the covered time. Measured is the share of the allocation whose SM activity is known.")),
      usage.jobs.length > 0 && card("Running jobs that state their size", table("Job", (job) => job.id, JOB_COLUMNS, usage.jobs)));
  }

  const root = h("div.stack", h("h1", "Usage"), h("div.tools", h("label", { for: "period" }, "Period"), periods, covered), body);
  return { root, load, show, pause: () => 15_000, close() {} };
}
