// Text from the trace enters the page only through `visible`, as text nodes.
// Only the rows in view exist as elements, and a span's details are parsed when it is selected.
"use strict";
const ROW_HEIGHT = 26, INDENT = 14, MAX_INDENT = 12;
const byId = (id) => document.getElementById(id);
const overview = JSON.parse(byId("overview").textContent);
const rows = overview.rows;
const details = byId("spans").textContent.split("\n");
const tree = byId("tree");
const collapsed = new Set();
let shown = [], selected = 0;

// Each row learns its parent and where its subtree ends.
rows.forEach((row, index) => {
  let parent = index - 1;
  while (parent >= 0 && rows[parent].depth >= row.depth) parent = rows[parent].parent;
  Object.assign(row, { parent, last: index, errorsBelow: 0 });
});
for (const row of rows.toReversed()) {
  const parent = rows[row.parent];
  if (!parent) continue;
  parent.last = Math.max(parent.last, row.last);
  parent.errorsBelow += row.errorsBelow + (row.error ? 1 : 0);
}

function visible(text) {
  const hidden = /(?![\n\t\u200c\u200d]|\r\n)[\p{Cc}\p{Cf}]/gu;
  return String(text).replace(hidden, (c) => "\\u" + c.codePointAt(0).toString(16).padStart(4, "0"));
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  for (const child of children.flat()) {
    if (child || child === 0) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const pairs = (entries) => entries.map(([k, v]) => make("div", "", make("dt", "", k), make("dd", "", v)));
const badges = (row) => [
  row.error && make("span", "badge error", row.error),
  row.failover && make("span", "badge failover", "failed over"),
];

// The waterfall.

function drawRow(index, position) {
  const row = rows[index], closed = collapsed.has(index);
  const indent = make("span", "indent"), bar = make("span", "bar");
  indent.style.width = Math.min(row.depth, MAX_INDENT) * INDENT + "px";
  bar.style.left = row.left * 100 + "%";
  bar.style.width = row.width * 100 + "%";
  const label = make("span", "label", indent, make("span", "twisty"),
    row.depth > MAX_INDENT && make("span", "", `[${row.depth}]`), make("span", "name", row.name), badges(row),
    closed && row.errorsBelow > 0 && make("span", "badge error", count(row.errorsBelow, "error") + " inside"),
    make("span", "muted", row.note));
  const element = make("div", `row ${row.kind} ${row.error ? "error" : ""}`, label, make("span", "track", bar),
    [row.time, row.tokens, row.cost].map((text) => make("span", "number", text)));
  Object.assign(element, { id: "row-" + index, role: "treeitem", ariaLevel: row.depth + 1, ariaSelected: index === selected });
  if (row.last > index) element.ariaExpanded = !closed;
  element.style.top = position * ROW_HEIGHT + "px";
  element.onclick = (event) => {
    if (event.target.matches(".twisty")) toggle(index);
    select(index);
  };
  return element;
}

function draw() {
  const first = Math.floor(tree.scrollTop / ROW_HEIGHT);
  const inView = shown.slice(first, first + Math.ceil(tree.clientHeight / ROW_HEIGHT) + 2);
  byId("rows").replaceChildren(...inView.map((index, offset) => drawRow(index, first + offset)));
  tree.setAttribute("aria-activedescendant", "row-" + selected);
}

function layOut() {
  shown = [];
  for (let i = 0; i < rows.length; i = (collapsed.has(i) ? rows[i].last : i) + 1) shown.push(i);
  byId("rows").style.height = shown.length * ROW_HEIGHT + "px";
  draw();
}

function toggle(index) {
  if (!collapsed.delete(index) && rows[index].last > index) collapsed.add(index);
  layOut();
}

function select(index) {
  if (!rows[index]) return;
  selected = index;
  const before = collapsed.size;
  for (let i = rows[index].parent; i >= 0; i = rows[i].parent) collapsed.delete(i);
  if (collapsed.size < before) layOut();
  const top = shown.indexOf(index) * ROW_HEIGHT;
  tree.scrollTop = Math.min(top, Math.max(tree.scrollTop, top + ROW_HEIGHT - tree.clientHeight));
  byId("axis").replaceChildren(make("span", "", 0), make("span", "", overview.durations[rows[index].trace]));
  draw();
  describe(index);
}

function selectNext(matches) {
  const next = rows.findIndex((row, index) => index > selected && matches(row));
  select(next < 0 ? rows.findIndex(matches) : next);
}

// The details.

// Long integers, such as ids, would lose their last digits as JavaScript numbers.
const parse = (text) => JSON.parse(text, (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value);
const pretty = (value, indent) => (typeof value === "string" ? value : JSON.stringify(value, null, indent));

function drawPart(part) {
  if (part?.type === "text") return make("div", "", pretty(part.content));
  const { type, id, name, ...rest } = Object(part);
  const values = Object.values(rest);
  return make("div", "", make("b", "", [type, name].filter(Boolean).map((v) => pretty(v)).join(" ")),
    make("pre", "", pretty(type ? (values.length === 1 ? values[0] : rest) : part, 2)));
}

function drawContent(key, value) {
  try {
    if (typeof value === "string") value = parse(value);
  } catch {
    // Plain text, or JSON that a backend cut: it is shown as it is.
  }
  if (key.startsWith("gen_ai.tool.") || !Array.isArray(value)) {
    return make("div", "message tool", make("pre", "", pretty(value, 2)));
  }
  return value.map((item) => Array.isArray(item?.parts)
    ? make("div", "message " + (item.role === "assistant" ? "model" : item.role === "tool" ? "tool" : "agent"),
      make("b", "", pretty(item.role)), item.parts.map(drawPart))
    : make("div", "message other", drawPart(item)));
}

function describe(index) {
  const row = rows[index], span = parse(details[index]);
  const list = (entries) => make("dl", "", pairs(entries.map(([key, value]) => [key, pretty(value)])));
  const content = Object.entries(overview.content).filter(([key]) => key in span.attributes);
  byId("details").replaceChildren(make("div", "",
    make("h2", "", span.name),
    make("p", "muted", [row.time, row.tokens && row.tokens + " tokens", row.cost, row.note].filter(Boolean).join(" · ")),
    make("p", "", badges(row).flatMap((badge) => [badge, " "])),
    span.status && make("div", "message error", span.status),
    span.attributes["agent_otel.input.offset"] > 0 && make("p", "muted", "Earlier messages are on earlier calls."),
    content.flatMap(([key, title]) => [make("h3", "", title), drawContent(key, span.attributes[key])].flat()),
    row.kind === "model" && !content.length && make("p", "muted", "No messages: content capture was off."),
    span.events.flatMap(([name, after, attributes]) =>
      [make("h3", "", `${name || "event"} after ${after}`), list(Object.entries(attributes))]),
    make("h3", "", "Attributes"),
    list(Object.entries(span.attributes).filter(([key]) => !Object.hasOwn(overview.content, key))),
    make("h3", "", "Span"),
    list(Object.entries(span.facts))));
  byId("details").scrollTop = 0;
}

// The controls.

for (const [id, key] of [["errors", "error"], ["failovers", "failover"]]) {
  const total = rows.filter((row) => row[key]).length;
  Object.assign(byId(id), { textContent: count(total, key), hidden: !total });
  byId(id).onclick = () => selectNext((row) => row[key]);
}
byId("collapse").onclick = () => {
  rows.forEach((row, index) => row.last > index && collapsed.add(index));
  layOut();
  select(rows.findLastIndex((row, index) => index <= selected && row.parent < 0));
};
byId("expand").onclick = () => {
  collapsed.clear();
  layOut();
  select(selected);
};
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};
byId("find").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  const wanted = event.target.value.toLowerCase();
  const found = new Set(rows.filter((_, index) => wanted && details[index].toLowerCase().includes(wanted.replaceAll("<", "\\u003c"))));
  byId("found").value = wanted && count(found.size, "span");
  selectNext((row) => found.has(row));
};
tree.onkeydown = (event) => {
  const row = rows[selected], open = row.last > selected && !collapsed.has(selected);
  const move = (by) => select(shown[Math.max(0, Math.min(shown.length - 1, shown.indexOf(selected) + by))]);
  const page = Math.floor(tree.clientHeight / ROW_HEIGHT);
  const action = {
    ArrowDown: () => move(1),
    ArrowUp: () => move(-1),
    PageDown: () => move(page),
    PageUp: () => move(-page),
    Home: () => move(-Infinity),
    End: () => move(Infinity),
    ArrowLeft: () => (open ? toggle(selected) : select(row.parent)),
    ArrowRight: () => (open ? move(1) : toggle(selected)),
    Enter: () => toggle(selected),
    " ": () => toggle(selected),
    e: () => byId("errors").click(),
    f: () => byId("failovers").click(),
    "/": () => byId("find").focus(),
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};
tree.onscroll = draw;
new ResizeObserver(draw).observe(tree);

document.title = byId("title").textContent = visible(overview.title);
byId("subtitle").textContent = visible(overview.subtitle);
byId("figures").append(...pairs(Object.entries(overview.figures)));
byId("totals").hidden = !overview.tables.length;
byId("tables").append(
  make("table", "", overview.tables.map((table) => make("tbody", "",
    table.map((cells, line) => make("tr", "", cells.map((cell) => make(line ? "td" : "th", "", cell))))))),
  make("p", "muted", overview.legend));
layOut();
select(0);
