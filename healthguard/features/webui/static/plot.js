// Plots a line for each GPU and the rules' thresholds. The timeline's entries are marked above.

import { amount, clock, fill, h, svg } from "./dom.js";

const HEIGHT = 290, TOP = 40, BOTTOM = 24, RIGHT = 58;
export const MARKS = { event: "◆", opened: "▼", cleared: "○", repaired: "○", reboot: "↻", replaced: "↻", step: "■", operator: "●" };
const LEGEND = [["event", "event"], ["opened", "finding"], ["step", "action"], ["operator", "operator"], ["reboot", "reboot"], ["cleared", "cleared"]];
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 360, 720, 1440, 2880, 10080, 43200].map((minutes) => minutes * 60);

function ticks(low, high, step, offset = 0) {
  const first = Math.ceil((low - offset) / step);
  return Array.from({ length: Math.floor((high - offset) / step) - first + 1 }, (_, place) => (first + place) * step + offset || 0);
}

function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
}

export function plotter() {
  const picture = h("div.plot"), legend = h("div.legend"), tip = h("div.tip", { hidden: true });
  const root = h("div.map-frame", picture, legend, tip);
  let plot, moments, x;

  function draw() {
    if (!plot?.signal) return fill(picture, plot && h("p.muted", "This node has sent no signals.")), fill(legend);
    const { times, lines, signal: { unit } } = plot, width = picture.clientWidth;
    const values = lines.flatMap((line) => line.values).filter((value) => value !== null);
    const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((one, other) => pick(one, other), values[0] ?? 0));
    const levels = plot.thresholds.map((one) => one.value);
    let low = Math.min(least, ...levels), high = Math.max(most, ...levels);
    if (unit === "flag" || unit === "ratio") [low, high] = [Math.min(low, 0), Math.max(high, 1)];
    const margin = (high - low) * 0.08 || Math.abs(high) * 0.05 || 1, scale = unit === "bytes" ? 2 ** 30 : 1;
    [low, high] = [low >= 0 ? Math.max(low - margin, -margin / 4) : low - margin, high + margin];
    const grid = ticks(low, high, Math.max(unit === "flag" ? 1 : 0, roundStep((high - low) / 6 / scale) * scale));
    const left = 14 + 7 * Math.max(...grid.map((value) => amount(value, unit).length), 1), right = width - RIGHT;
    const end = plot.time, start = Math.min(times[0], end - 300);
    x = (time) => left + ((time - start) / (end - start)) * (right - left);
    const y = (value) => HEIGHT - BOTTOM - ((value - low) / (high - low)) * (HEIGHT - BOTTOM - TOP);
    const across = (value, kind) => svg("line", { class: kind, x1: left, x2: right, y1: y(value), y2: y(value) });
    const path = (line) => line.values.map((value, at) => value === null ? "" : `${(line.values[at - 1] ?? null) === null ? "M" : "L"}${x(times[at]).toFixed(1)} ${y(value).toFixed(1)}h0`).join("");
    const step = TIME_STEPS.find((one) => (end - start) / one <= (right - left) / 80) ?? end - start;
    const named = [];
    const name = (line) => {
      const last = line.values.findLast((value) => value !== null);
      if (last === undefined || named.some((other) => Math.abs(other - y(last)) < 13)) return null;
      named.push(y(last));
      return svg("text", { class: line.flagged ? "flagged" : "", x: right + 6, y: y(last) + 4 }, line.label);
    };
    // A GPU is named if it has a finding, or ends far from the rest.
    const ends = lines.map((line) => line.values.at(-1)).sort((one, other) => one - other);
    const apart = (line) => lines.length === 1 || Math.abs(line.values.at(-1) - ends[ends.length >> 1]) > (high - low) / 3;
    const stacked = new Map();
    const mark = (moment) => {
      const at = x(moment.time), column = Math.round(at / 12), marks = stacked.get(column) ?? new Set();
      if (marks.has(MARKS[moment.kind]) || marks.size === 3) return null;
      stacked.set(column, marks.add(MARKS[moment.kind]));
      return svg("g", { class: `mark ${moment.kind}` }, svg("title", {}, `${clock(moment.time, end)} ${moment.text}`),
        marks.size === 1 && svg("line", { x1: at, x2: at, y1: TOP, y2: HEIGHT - BOTTOM }),
        svg("text", { x: at, y: TOP + 9 - 11 * marks.size, "text-anchor": "middle" }, MARKS[moment.kind] ?? "●"));
    };
    const within = moments.filter((moment) => moment.time >= start && moment.time <= end);
    const summary = `${plot.signal.id} since ${clock(times[0], end)}. Now: ${lines.map((line) => `${line.label} ${amount(line.values.at(-1), unit)}`).join(", ")}.`;
    fill(picture, svg("svg", { width, height: HEIGHT, role: "img", "aria-label": summary },
      grid.map((value) => [across(value, "grid"), svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, amount(value, unit))]),
      ticks(start, end, step, new Date().getTimezoneOffset() * 60).map((time) => svg("text", { x: x(time), y: HEIGHT - 5, "text-anchor": "middle" }, clock(time, step < 7200 ? time : end))),
      within.map(mark),
      [false, true].map((flagged) => lines.filter((line) => line.flagged === flagged).map((line) => svg("path", { class: flagged ? "trace flagged" : "trace", d: path(line) }))),
      plot.thresholds.map((one) => [across(one.value, "threshold"), svg("text", { class: "threshold", x: left + 6, y: y(one.value) - 6 }, `${one.rule}: ${one.operator} ${amount(one.value, unit)}`)]),
      [...lines.filter((line) => line.flagged), ...lines.filter(apart)].map(name)));
    fill(legend,
      lines.some((line) => line.flagged) && h("span", h("i.stroke.flagged"), "has a finding"),
      lines.some((line) => !line.flagged) && h("span", h("i.stroke"), "no finding"),
      levels.length > 0 && h("span", h("i.stroke.threshold"), "threshold"),
      LEGEND.filter(([kind]) => within.some((one) => MARKS[one.kind] === MARKS[kind])).map(([kind, text]) => h("span", h(`b.mark.${kind}`, MARKS[kind]), text)));
  }

  picture.addEventListener("pointermove", (event) => {
    if (!plot?.signal) return;
    const at = event.clientX - picture.getBoundingClientRect().left, gaps = plot.times.map((time) => Math.abs(x(time) - at));
    const place = gaps.indexOf(Math.min(...gaps));
    fill(tip, h("strong", clock(plot.times[place], plot.time)),
      moments.filter((moment) => Math.abs(x(moment.time) - at) < 8).slice(-4).map((moment) => h("div", `${MARKS[moment.kind] ?? "●"} ${moment.text}`)),
      plot.lines.slice(0, 16).map((line) => h("div", `${line.label}: ${amount(line.values[place], plot.signal.unit)}`)));
    tip.hidden = false;
    tip.style.top = `${TOP}px`;
    tip.style.left = `${Math.max(0, at > picture.clientWidth / 2 ? at - tip.offsetWidth - 14 : at + 14)}px`;
  });
  picture.addEventListener("pointerleave", () => (tip.hidden = true));
  const resized = new ResizeObserver(() => requestAnimationFrame(draw));
  resized.observe(picture);
  return {
    root,
    show(nextPlot, nextMoments) {
      [plot, moments] = [nextPlot, nextMoments];
      draw();
    },
    close: () => resized.disconnect(),
  };
}
