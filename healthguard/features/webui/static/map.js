// The fleet map, on one canvas that is as large as its visible area. Only the racks in view are drawn.

import { h, STATES } from "./dom.js";
import { STEPS } from "./scale.js";

export const OUT = 4, AVOIDED = 8, OVER_LIMIT = 16, SILENCED = 32, MAINTENANCE = 64, NOT_OUT = 128;
const TALLEST = 36, WIDEST = 16;
const GLYPHS = ["", "?", "!", "✕"];

/** `describe(node, cell)` gives lines of text; `open(node)` is called on a click or Enter. */
export function fleetMap(describe, open) {
  const label = "Map of the fleet. Arrow keys move between GPUs, and Enter opens the node.";
  const canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": label });
  const spacer = h("div", canvas), scroller = h("div.map", spacer);
  const tip = h("div.tip", { role: "status", hidden: true }), root = h("div.map-frame", scroller, tip);
  const pen = canvas.getContext("2d");
  let fleet, size, cursor, boxes = [];

  function arrange() {
    if (!fleet) return;
    const width = scroller.clientWidth, { compact, layout } = fleet;
    const columns = Math.min(WIDEST, layout.gpus.reduce((most, gpus) => Math.max(most, gpus), 4));
    const longest = layout.names.reduce((most, name) => Math.max(most, name.length), 0);
    const [gap, pad, head, name] = compact ? [8, 0, 14, 9] : [10, 8, 22, Math.min(longest, 16) * 6.7 + 22];
    const tail = compact ? 0 : 26, frame = 2 * pad + name + tail;
    const fit = Math.max(1, Math.floor((width + gap) / (frame + columns * (compact ? 6 : 17) + gap)));
    // Make the rows even: six racks are two rows of three, and not four and two.
    const across = compact || layout.racks.length <= fit ? fit : Math.ceil(layout.racks.length / Math.ceil(layout.racks.length / fit));
    const outer = (width + gap) / across - gap, pitch = Math.min(compact ? 8 : 32, Math.floor((outer - frame) / columns));
    size = { pad, head, name, pitch, outer, columns, row: Math.min(pitch, compact ? 6 : 21) };
    boxes = [];
    let y = 0, bottom = 0;
    for (const [title, all] of fleet.racks) {
      for (let from = 0; from < all.length; from += TALLEST) {
        const nodes = all.slice(from, from + TALLEST), height = head + nodes.length * size.row + 2 * pad;
        if (boxes.length && boxes.length % across === 0) y = bottom + gap;
        boxes.push({ title, nodes, x: Math.round((boxes.length % across) * (outer + gap)), y, height });
        bottom = Math.max(bottom, y + height);
      }
    }
    spacer.style.height = `${bottom}px`;
    if (cursor) cursor = find(cursor.node, cursor.gpu);
    draw();
  }

  function find(node, gpu) {
    const box = boxes.find((one) => one.nodes.includes(node));
    return box && { box, node, gpu: Math.max(0, Math.min(gpu, fleet.layout.gpus[node] - 1)) };
  }

  const pitchOf = (node) => size.pitch * Math.min(1, size.columns / (fleet.layout.gpus[node] || 1));
  const left = (box) => Math.round(box.x + size.pad + size.name);
  const top = (box, line) => box.y + size.pad + size.head + line * size.row;

  function fitted(text, room) {
    if (pen.measureText(text).width <= room) return text;
    let rest = text.slice(-60);
    while (rest && pen.measureText(`…${rest}`).width > room) rest = rest.slice(1);
    return `…${rest}`;
  }

  function draw() {
    if (!fleet) return;
    const width = scroller.clientWidth, height = scroller.clientHeight, from = scroller.scrollTop, { compact } = fleet;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, -from * devicePixelRatio);
    pen.textBaseline = "middle";
    const style = getComputedStyle(root), seen = {};
    const colour = (name) => (seen[name] ??= style.getPropertyValue(`--${name}`));
    const block = (name, x, y, w, tall, radius) => {
      pen.fillStyle = colour(name);
      if (compact) return pen.fillRect(x, y, w, tall);
      pen.beginPath();
      pen.roundRect(x, y, w, tall, radius);
      pen.fill();
    };
    const write = (text, name, x, y, font, align = "left", room = Infinity) => {
      Object.assign(pen, { fillStyle: colour(name), font: `${font} ${colour(align === "left" ? "mono" : "sans")}`, textAlign: align });
      pen.fillText(fitted(text, room), x, y);
    };
    const space = compact ? 1 : 3, tall = size.row - space, { scale } = fleet;
    for (const box of boxes.filter((one) => one.y < from + height && one.y + one.height > from)) {
      if (!compact) block("page", box.x, box.y, size.outer, box.height, 8);
      if (compact) write(box.title.split(" – ")[0], "muted", left(box), box.y + 7, "9px", "left", size.outer - 3);
      else write(box.title, "ink", box.x + size.pad, box.y + size.pad + 7, "bold 11px", "left", size.outer - 2 * size.pad);
      box.nodes.forEach((node, line) => {
        const y = top(box, line), middle = y + tall / 2 + 0.5, flags = fleet.nodes[node], state = flags & 3, pitch = pitchOf(node);
        if (state) write(GLYPHS[state], `${STATES[state]}-ink`, left(box) - (compact ? 5 : 9), middle, `bold ${compact ? 9 : 12}px`, "center");
        if (!compact) {
          write(fleet.layout.names[node], state > 1 ? "ink" : "muted", box.x + size.pad, middle, `${state > 1 ? "bold " : ""}11px`, "left", size.name - 18);
          const tag = [[OUT, "OUT"], [NOT_OUT, "IN!"], [OVER_LIMIT, "LIM"], [MAINTENANCE, "MNT"], [AVOIDED, "AVD"], [SILENCED, "SIL"]].find(([flag]) => flags & flag);
          if (tag) write(tag[1], flags & (OUT | NOT_OUT | OVER_LIMIT) ? "unhealthy-ink" : "muted", left(box) + size.columns * size.pitch + 14, middle, "bold 9px", "center");
          if (!fleet.layout.gpus[node]) write("no GPU data", "muted", left(box), middle, "11px");
        } else if (!fleet.layout.gpus[node]) block("unknown", left(box), y, size.columns * size.pitch - space, tall);
        for (let gpu = 0; gpu < fleet.layout.gpus[node]; gpu++) {
          const cell = fleet.starts[node] + gpu, x = left(box) + gpu * pitch, wide = Math.max(1, pitch - space);
          const code = scale ? Number(Number.isNaN(scale.values[cell])) : fleet.gpus[cell];
          const step = scale && !code ? scale.step(cell) : null, odd = step === null ? 0 : scale.odd[cell];
          const shade = step === null ? STATES[code] : `${scale.ramp}-${step}`;
          // Cells of this size have no room for a glyph, so one that needs attention is drawn larger.
          const inset = compact && (odd || code > 1) ? -1 : compact && code ? 1 : 0;
          block(shade, x + inset, y + inset, wide - 2 * inset, tall - 2 * inset, 3);
          const mark = odd ? (odd > 0 ? "▲" : "▼") : GLYPHS[code];
          const strong = step === STEPS - 1 || step === STEPS - 2 || (step < 2 && scale?.ramp === "apart");
          if (mark && !compact) write(mark, odd ? (strong ? "card" : "ink") : `on-${shade}`, x + wide / 2, middle, "bold 11px", "center");
        }
      });
    }
    showCursor(colour("ink"));
  }

  function showCursor(ink) {
    tip.hidden = !cursor;
    if (!cursor) return;
    const { box, node, gpu } = cursor, x = left(box) + gpu * pitchOf(node), y = top(box, box.nodes.indexOf(node));
    Object.assign(pen, { strokeStyle: ink, lineWidth: 2 });
    pen.strokeRect(x - 1.5, y - 1.5, pitchOf(node), size.row);
    const [title, ...lines] = describe(node, fleet.layout.gpus[node] ? fleet.starts[node] + gpu : null);
    if (tip.textContent !== title + lines.join("")) tip.replaceChildren(h("strong", title), ...lines.map((line) => h("div", line)));
    const at = y - scroller.scrollTop, below = at + size.row + 8;
    tip.style.left = `${Math.max(0, Math.min(x - 20, scroller.clientWidth - tip.offsetWidth))}px`;
    tip.style.top = `${below + tip.offsetHeight > scroller.clientHeight ? at - tip.offsetHeight - 8 : below}px`;
  }

  function under(event) {
    const x = event.offsetX, y = event.offsetY + scroller.scrollTop;
    const box = boxes.find((one) => x >= one.x && x < one.x + size.outer && y >= one.y && y < one.y + one.height);
    const node = box?.nodes[Math.floor((y - top(box, 0)) / size.row)];
    return node === undefined ? null : find(node, Math.floor((x - left(box)) / pitchOf(node)));
  }

  function point(next) {
    if (next?.node === cursor?.node && next?.gpu === cursor?.gpu) return;
    cursor = next;
    canvas.classList.toggle("pointing", Boolean(next));
    draw();
  }

  function press(event) {
    if (event.key === "Enter" && cursor) return open(cursor.node);
    if (event.key === "Escape") return point(null);
    const moves = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], PageUp: [-TALLEST, 0], PageDown: [TALLEST, 0], Home: [-Infinity, 0], End: [Infinity, 0] };
    if (!moves[event.key] || !boxes.length) return;
    event.preventDefault();
    const order = boxes.flatMap((box) => box.nodes), [down, right] = cursor ? moves[event.key] : [0, 0];
    const place = Math.max(0, Math.min(order.length - 1, order.indexOf(cursor?.node) + down));
    const next = find(order[place], (cursor?.gpu ?? 0) + right), y = top(next.box, next.box.nodes.indexOf(next.node));
    scroller.scrollTop = Math.min(y - 40, Math.max(scroller.scrollTop, y + 40 - scroller.clientHeight));
    point(next);
  }

  canvas.addEventListener("mousemove", (event) => point(under(event)));
  canvas.addEventListener("click", (event) => under(event) && open(under(event).node));
  canvas.addEventListener("keydown", press);
  for (const name of ["mouseleave", "blur"]) canvas.addEventListener(name, () => point(null));
  scroller.addEventListener("scroll", draw);
  const resized = new ResizeObserver(() => requestAnimationFrame(arrange)), scheme = matchMedia("(prefers-color-scheme: dark)");
  resized.observe(scroller);
  scheme.addEventListener("change", draw);
  return {
    root,
    show(next) {
      fleet = next;
      arrange();
    },
    close() {
      resized.disconnect();
      scheme.removeEventListener("change", draw);
    },
  };
}
