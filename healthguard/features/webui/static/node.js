// One node: its verdict, a plot, its findings and GPUs, what brings it back, and its timeline.

import { ask } from "./api.js";
import { commands } from "./commands.js";
import { amount, badge, card, clock, fill, glyph, h, offer, plural, span } from "./dom.js";
import { MARKS, plotter } from "./plot.js";

const STEPS = ["out", "emptying", "repairing", "verifying", "back"];
const COLUMNS = [["util", "Util"], ["temperature", "Temp"], ["power", "Power"], ["sm_clock", "SM clock"], ["memory_used", "Memory"], ["ecc_correctable", "Corrected"]];
const RECENT = 12;

export function nodeView(name, session, refresh) {
  const path = `v1/nodes/${encodeURIComponent(name)}`, plot = plotter(), operate = commands(session, refresh);
  let signal = "";
  const onchange = (event) => {
    signal = event.target.value;
    refresh();
  };
  const signals = h("select", { id: "signal", onchange }), help = h("span.muted");
  const [title, verdict, below, side, missing] = [h("div.title", h("h1", name)), h("div.verdict"), h("div.stack"), h("aside"), h("p.card", { hidden: true })];
  const chart = h("section.card", h("div.tools", h("label", { for: "signal" }, "Signal"), signals, help), plot.root);
  const body = h("div.stack", { hidden: true },
    h("section.card", h("div.heading", title, operate.root), verdict, operate.outcome),
    h("div.columns", h("div.stack", chart, below), side));
  document.title = `${name} · healthguard`;

  async function load() {
    const { controller } = await ask("v1/session");
    try {
      const [node, why, trace] = await Promise.all([path, `${path}/explain`, `${path}/trace?signal=${encodeURIComponent(signal)}`].map((one) => ask(one)));
      return { controller, node, why, trace };
    } catch (error) {
      if (error.status !== 404) throw error;
      return { controller };
    }
  }

  function show({ node, why, trace }) {
    [body.hidden, missing.hidden] = [!node, Boolean(node)];
    if (!node) return fill(missing, `No node is called “${name}”.`);
    const now = why.time, models = [...new Set(node.gpus.map((gpu) => gpu.model).filter(Boolean))];
    const facts = [
      node.gpus.length && `${node.gpus.length} × ${models.join(", ") || "GPU"}`,
      node.versions.driver && `driver ${node.versions.driver}`,
      node.time ? `reported ${span(now - node.time)} ago` : "has not reported",
    ];
    fill(title, h("h1", node.node), badge(node.state), h("span.muted", facts.filter(Boolean).join(" · ")));
    fill(verdict, h("p.lead", why.verdict), why.restraints.map((one) => h("p.restraint", one.text)), lifecycle(node.lifecycle, now));
    operate.show(node);
    offer(signals, trace.choices.map(({ id }) => [id, id]), trace.signal?.id ?? "");
    fill(help, trace.signal?.help);
    plot.show(trace, why.timeline);
    fill(below, findings(why), node.gpus.length > 0 && gpus(node, trace));
    fill(side, wayBack(why), timeline(why), idleRules(why), schedulers(why));
  }

  return { root: h("div.stack", h("a.back", { href: "#/" }, "← Fleet"), missing, body), load, show, pause: () => 2000, close: plot.close };
}

function lifecycle(progress, now) {
  if (!progress) return null;
  const steps = STEPS.includes(progress.step) ? STEPS : [progress.step];
  const relapses = progress.relapses > 0 && ` · ${plural(progress.relapses, "relapse")}`;
  return h("div.journey",
    h("ol.steps", { "aria-label": "Life cycle" }, steps.map((step) => h("li", { "aria-current": step === progress.step && "step" }, step))),
    h("span.muted", `for ${span(now - progress.since)}`, progress.waits_for && ` · waits for ${progress.waits_for}`, relapses));
}

function findings({ faults, time }) {
  const row = ({ finding, values_now }) => {
    const { condition, values = {}, jobs = [], events = [], gpu } = finding.evidence;
    const facts = [
      ["Condition", condition && h("code", condition)],
      ["Values", Object.entries(values).map(([name, value]) => `${name} was ${amount(value)}, is ${amount(values_now[name])}`).join("; ")],
      ["Log", events.at(-1)?.text && h("code", events.at(-1).text)],
      ["Serial", gpu?.serial],
      ["Jobs hit", jobs.map(jobName).join(", ")],
      ["What to do", finding.runbook],
      ["Clears", finding.clears],
    ];
    const terms = [finding.rule, finding.action !== "none" && finding.action, finding.dry_run && "dry run", finding.count > 1 && plural(finding.count, "event")];
    return h("li",
      h("div.line", badge(finding.severity), h("span.muted.grow", terms.filter(Boolean).join(" · ")), h("span.muted", `${span(time - finding.opened)} ago`)),
      h("h3", finding.summary),
      h("dl", facts.filter(([, value]) => value).map(([term, value]) => [h("dt", term), h("dd", value)])));
  };
  return card("Findings", faults.length ? h("ul.rows", faults.map(row)) : h("p.muted", "None is open."));
}

const jobName = (job) => (job.team ? `${job.id} (${job.team})` : job.id);

function gpus(node, trace) {
  const units = Object.fromEntries(trace.choices.map(({ id, unit }) => [id, unit]));
  const columns = COLUMNS.filter(([signal]) => node.gpus.some((gpu) => signal in gpu.signals));
  const row = (gpu) => {
    const own = node.findings.filter((one) => one.subject === (gpu.uuid ?? gpu.pci ?? String(gpu.index)) && one.severity !== "info" && !one.dry_run);
    const grave = own.some((one) => one.severity === "page" || !["none", "avoid"].includes(one.action));
    const state = grave ? "unhealthy" : own.length ? "degraded" : Object.keys(gpu.signals).length ? "healthy" : "unknown";
    const work = [...(gpu.jobs ?? []).map(jobName), ...(gpu.processes ?? []).map((one) => one.name ?? `pid ${one.pid}`)];
    return h("tr", { class: own.length ? "flagged" : null },
      h("th", { scope: "row", title: gpu.uuid }, glyph(state), ` ${gpu.index ?? "–"}`, h("span.unseen", ` ${state}`)),
      columns.map(([signal]) => h("td.number", amount(gpu.signals[signal], units[signal]))),
      h("td", work.join(", ") || (gpu.jobs ? "free" : "–")), h("td.muted", gpu.serial ?? "–"), h("td.muted", gpu.pci ?? "–"));
  };
  const head = h("tr", h("th", "GPU"), columns.map(([, label]) => h("th.number", label)), h("th", "Work"), h("th", "Serial"), h("th", "PCI"));
  return card("GPUs", h("div.wide", { tabindex: 0 }, h("table", h("thead", head), h("tbody", node.gpus.map(row)))));
}

function wayBack({ way_back }) {
  return way_back.length > 0 && card("What brings it back", h("ul.rows", way_back.map((one) => h("li", h("div", one.text), one.command && h("code", one.command)))));
}

function idleRules({ idle_rules }) {
  const rows = (rules) => h("ul.rows", rules.map((one) => h("li", h("b", one.rule), h("div.muted", one.text))));
  const stirring = (one) => ["waiting", "grace", "counting"].includes(one.standing);
  const [near, far] = [idle_rules.filter(stirring), idle_rules.filter((one) => !stirring(one))];
  return idle_rules.length > 0 && card("Rules without a finding", rows(near), far.length > 0 && h("details", h("summary", `${plural(far.length, "rule")} cannot judge it`), rows(far)));
}

function schedulers({ schedulers, told }) {
  const sent = (one) => [
    `A ${one.severity} for ${one.channels.join(", ") || "no channel"}`,
    Object.entries(one.troubles).map(([channel, cause]) => h("div.problem", `${channel}: ${cause}`)),
  ];
  const rows = [...schedulers.map((one) => [h("b", one.scheduler), `: ${one.text}`]), ...told.map(sent)];
  return rows.length > 0 && card("Schedulers and messages", h("ul.rows", rows.map((one) => h("li", one))));
}

function timeline({ timeline, timeline_cut, history_error, time }) {
  const row = (one) => h("li", h("time", { title: new Date(one.time * 1000).toISOString() }, clock(one.time, time)), h(`b.mark.${one.kind}`, { title: one.kind }, MARKS[one.kind] ?? "●"), h("span", one.text));
  const rows = timeline.toReversed().map(row);
  return card("Timeline",
    rows.length ? h("ol.timeline", rows.slice(0, RECENT)) : h("p.muted", "Nothing has happened to it."),
    rows.length > RECENT && h("details", h("summary", `${rows.length - RECENT} earlier`), h("ol.timeline", rows.slice(RECENT)), timeline_cut && h("p.muted", "Still earlier ones are left out.")),
    history_error && h("p.problem", history_error));
}
