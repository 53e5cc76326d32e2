// Builds elements and formats values. Strings always become text nodes, so they cannot inject markup.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `h("p.muted", {title}, "text")`; the attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return build(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, rest);
}

export function svg(tag, attributes, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Changes only what differs, so that focus, selection and open <details> survive a poll. Listeners are not updated. */
export function fill(parent, ...children) {
  patch(parent, [...h("div", children).childNodes]);
}

function patch(parent, wanted) {
  const shown = [...parent.childNodes];
  wanted.forEach((node, place) => {
    const old = shown[place];
    if (!old) parent.append(node);
    else if (old.nodeName === "DETAILS" && node.nodeName === "DETAILS") patch(old, [...node.childNodes]);
    else if (old.nodeType === Node.ELEMENT_NODE && old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  shown.slice(wanted.length).forEach((node) => node.remove());
}

export const STATES = ["healthy", "unknown", "degraded", "unhealthy"];
const GLYPHS = { healthy: "✓", unknown: "?", degraded: "!", unhealthy: "✕", page: "✕", ticket: "!", info: "i" };

export const glyph = (kind) => h(`span.glyph.${kind}`, { "aria-hidden": "true" }, GLYPHS[kind]);
export const badge = (kind) => h("span.badge", glyph(kind), kind);
export const card = (title, ...body) => h("section.card", h("h2", title), body);
export const nodeUrl = (name) => `#/node/${encodeURIComponent(name)}`;
export const nodeLink = (name) => h("a", { href: nodeUrl(name) }, name);
export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function span(seconds) {
  const minutes = Math.floor(seconds / 60), hours = Math.floor(minutes / 60);
  if (minutes < 1) return `${Math.max(0, Math.round(seconds))} s`;
  if (hours < 1) return `${minutes} min`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} days`;
}

/** A time in the browser's time zone. The date is left out if it is that of `now`. */
export function clock(time, now = time) {
  const date = new Date(time * 1000), today = date.toDateString() === new Date(now * 1000).toDateString();
  const day = today ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString("en-GB", { ...day, hour: "2-digit", minute: "2-digit" });
}

const SUFFIXES = { celsius: " °C", watts: " W", megahertz: " MHz", seconds: " s" };

export function amount(value, unit) {
  if (value == null || Number.isNaN(value)) return "–";
  const short = (number) => number.toLocaleString("en", Math.abs(number) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
  if (unit === "ratio") return `${short(value * 100)}%`;
  if (unit === "bytes") return `${short(value / 2 ** 30)} GiB`;
  if (Math.abs(value) >= 1e6) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  return short(value) + (SUFFIXES[unit] ?? "");
}

/** Fills a <select> only if its options have changed, because that would close an open list. */
export function offer(select, options, chosen) {
  fill(select, options.map(([value, label]) => h("option", { value }, label)));
  if (select.value !== chosen) select.value = chosen;
}
