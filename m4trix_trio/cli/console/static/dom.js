// Making elements, wording figures, and moving between views. Stored text only ever becomes a text node.

/** `h("a.big", {href}, "text", child)`. Attributes and children that are null or false are left out. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4)) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(rest[0]?.constructor === Object ? rest.shift() : {})) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(child => child != null && child !== false));
  return element;
}

/** Gives a function that draws its data, unless that is as it was. So a poll disturbs no selection or focus. */
function whenChanged(draw) {
  let last;
  return data => {
    const now = JSON.stringify(data);
    if (now !== last) { last = now; draw(data); }
  };
}

function table(headings, rows) {
  const cell = (tag, index, content) => h(`${tag}.${headings[index][1] ?? ""}`, content);
  return h("div.card", h("table",
    h("thead", h("tr", headings.map(([name], index) => cell("th", index, name)))),
    h("tbody", rows.map(row => h("tr", row.map((content, index) => cell("td", index, content)))))));
}

const facts = pairs => h("dl", pairs.filter(([, value]) => value != null && value !== false && value !== "")
  .map(([name, value]) => h("div", h("dt", name), h("dd", value))));
const badge = status => h(`span.badge.${status}`, status);
const count = number => number.toLocaleString();
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const dollars = cost => `$${cost.toLocaleString(undefined, { minimumFractionDigits: 2, maximumFractionDigits: cost < 1 ? 4 : 2 })}`;
const when = at => new Date(at).toLocaleString("sv");
const shortId = id => /^[0-9a-f]{32}$/.test(id) ? id.slice(0, 8) : id;
const isUnfinished = run => run.status === "running" || run.status === "waiting";

function duration(ms) {
  if (ms < 1000) return `${Math.max(Math.round(ms), 0)} ms`;
  if (ms < 60e3) return `${(ms / 1000).toFixed(ms < 10e3 ? 2 : 1)} s`;
  const [large, small, size, parts] = ms < 3600e3 ? ["min", "s", 1e3, 60] : ms < 86400e3 ? ["h", "min", 60e3, 60] : ["d", "h", 3600e3, 24];
  const total = Math.round(ms / size);
  return `${Math.floor(total / parts)} ${large} ${total % parts} ${small}`;
}

// JSON

/** `JSON.parse` alone would round a large integer. */
function parseExactly(text) {
  return JSON.parse(text, (key, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value);
}

const PARTS_AT_ONCE = 200, CHARACTERS_AT_ONCE = 5000, OPEN_LEVELS = 4;

/** Strings keep their line breaks. What is long or deep is drawn only when it is asked for. */
function jsonView(value) {
  const more = (label, draw) => h("button.more", { type: "button", onclick: event => event.target.replaceWith(...draw()) }, label);
  function draw(value, depth) {
    if (typeof value === "string") {
      const rest = value.slice(CHARACTERS_AT_ONCE);
      return h("span.string", '"', value.slice(0, CHARACTERS_AT_ONCE), rest && more(`${count(rest.length)} more characters`, () => [rest]), '"');
    }
    if (value === null || typeof value !== "object" || JSON.isRawJSON?.(value)) return h("span.literal", JSON.stringify(value));
    const isList = Array.isArray(value), parts = Object.entries(value);
    const from = first => [
      ...parts.slice(first, first + PARTS_AT_ONCE).map(([key, part], index) =>
        h("div", !isList && [h("span.key", JSON.stringify(key)), ": "], draw(part, depth + 1), first + index < parts.length - 1 && ",")),
      ...parts.length > first + PARTS_AT_ONCE ? [more(`${count(parts.length - first - PARTS_AT_ONCE)} more`, () => from(first + PARTS_AT_ONCE))] : [],
    ];
    const inside = parts.length && depth && depth % OPEN_LEVELS === 0 ? more(counted(parts.length, "item"), () => from(0)) : from(0);
    return h("span", isList ? "[" : "{", inside, isList ? "]" : "}");
  }
  return h("div.json", draw(value, 0));
}

// Views

const present = values => Object.fromEntries(Object.entries(values).filter(([, value]) => value != null && value !== "" && value !== false));
const address = (view, values = {}) => `#${view}?${new URLSearchParams(present(values))}`;
const sessionOf = ({ session, principal }) => ({ session, principal });
const idsOf = run => ({ ...sessionOf(run), run: run.run });

function showTrouble(text) {
  Object.assign(document.getElementById("trouble"), { textContent: text ?? "", hidden: !text });
}

/** Shows the view that the address names. A view takes its element, its parameters, and a signal that it has been left. */
function route(views, first) {
  let leaving;
  const show = async () => {
    leaving?.abort();
    const { signal } = leaving = new AbortController(), [, named, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
    const name = Object.hasOwn(views, named) ? named : first;
    for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === address(name) ? "page" : null;
    showTrouble(null);
    scrollTo(0, 0);
    try {
      await views[name](fill(document.querySelector("main")), Object.fromEntries(new URLSearchParams(query)), signal);
    } catch (error) {
      if (!signal.aborted) showTrouble(error.message);
    }
  };
  addEventListener("hashchange", show);
  show();
}
