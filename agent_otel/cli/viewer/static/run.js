// The screen of one run, or of a whole trace.
import { drawChart } from "chart.js";
import { Conversation } from "conversation.js";
import { drawDetails } from "details.js";
import { fill, make, refill, visible } from "dom.js";
import { Finder } from "find.js";
import { drawFindings, drawHeading, drawTotals } from "overview.js";
import { entryLink, remember, spanLink, traceOf } from "routes.js";
import { follower } from "scroller.js";
import { source } from "source.js";
import { Waterfall, rowsOf } from "waterfall.js";
import { count, statusOf } from "words.js";

const TABS = { waterfall: "Waterfall", conversation: "Conversation", totals: "Totals" };
const isFault = (row) => row.isFault;
const isFailover = (row) => row.failover;

/** The run that an address leads to. A span that is in no run leads to the whole trace. */
export function runAt(view, address) {
  const inRun = view.runs.find((run) => run.spans.includes(address));
  // While a run is open, the id of its own span may not be known yet.
  const elsewhere = view.runs.length > 1 && view.rows.some((row) => row.address === address);
  return inRun ?? (elsewhere ? undefined : view.runs[0]);
}

export class RunScreen {
  #finder = new Finder(
    () => this.#search(),
    (direction) => this.#goToMatch(direction),
  );
  #waterfall = new Waterfall(
    this.#finder,
    (row) => this.#select(row),
    () => this.#mark(),
  );
  #conversation = new Conversation();
  #heading = make("header.heading-of-run");
  #findings = make("section.card.findings.scrolls", { ariaLabel: "Findings" });
  #jumps = make("span.jumps");
  #chart = make("section.card.chart");
  #totals = make("div.totals");
  #reading = make(
    "section.card.reading.scrolls",
    { tabIndex: 0 },
    this.#conversation.element,
    this.#totals,
  );
  #details = make("aside.card.details", { ariaLabel: "The selected span" });
  #tabs = Object.entries(TABS).map(([value, title]) =>
    make("button", { role: "tab", value, onclick: () => this.#showTab(value) }, title),
  );
  #panes = make(
    "div.panes",
    make("nav.tabs", { role: "tablist" }, this.#tabs),
    make(
      "nav.toolbar",
      this.#finder.element,
      this.#jumps,
      make("button", { onclick: () => this.#waterfall.foldAll(true) }, "Fold"),
      make("button", { onclick: () => this.#waterfall.foldAll(false) }, "Unfold"),
    ),
    make("div.timeline", this.#waterfall.element, this.#chart),
    this.#reading,
    this.#details,
  );
  #followers = [this.#waterfall.scroller.element, this.#reading].map(follower);
  #route;
  /** The span that the URL names, until it has arrived. */
  #wanted;
  #view;
  #run;

  element = make("div.run-screen");

  keys = [
    ...this.#waterfall.keys,
    { keys: ["/"], does: "Find text", action: () => this.#finder.input.select() },
    { keys: ["n"], does: "Next match (Enter in the box)", action: () => this.#goToMatch(1) },
    {
      keys: ["N"],
      does: "Previous match (Shift+Enter in the box)",
      action: () => this.#goToMatch(-1),
    },
    { keys: ["e"], does: "Next error", action: () => this.#goTo(isFault) },
    { keys: ["f"], does: "Next failover", action: () => this.#goTo(isFailover) },
    { keys: ["Escape"], does: "Close the span", action: () => this.#view && this.#select(null) },
  ];

  /** Whether a route is to the run on screen, which can then keep its folds and scrolling. */
  has({ screen, address }) {
    return screen === "span"
      ? Boolean(this.#rowAt(address))
      : screen === "run" && this.#run?.spans.includes(address);
  }

  async open(route) {
    this.#wanted = route.screen === "span" && route.address;
    if (this.#view) return this.#select(this.#rowAt(this.#wanted));
    this.#route = route;
    await this.update(true);
  }

  concerns(traces) {
    return (this.#view?.traces ?? [traceOf(this.#route.address)]).some((id) => traces.has(id));
  }

  async update(changed) {
    const view =
      changed &&
      (await source.view(traceOf(this.#route.address)).catch((error) => this.#explain(error)));
    if (!this.element.isConnected) return;
    const wasRunning = this.#isRunning();
    if (view) this.#draw(view);
    if (!this.#view) return;
    const run = this.#run,
      { entry } = run ?? this.#view,
      status = statusOf(entry);
    refill(this.#heading, [entry, status, this.#view.runs.length], () =>
      drawHeading(this.#view, run),
    );
    refill(this.#findings, [run?.findings, run?.scores, status], () => run && drawFindings(run));
    if (this.#rowAt(this.#wanted)) this.#select(this.#rowAt(this.#wanted));
    const grew = view && (wasRunning || this.#isRunning());
    if (grew && !this.#waterfall.selected) for (const follow of this.#followers) follow();
  }

  #isRunning() {
    return this.#run && statusOf(this.#run.entry) === "running";
  }

  /** A run that is on screen stays there when the server has let it go, or has stopped. */
  #explain(error) {
    if (!this.#view) fill(this.element, make("div.empty", make("h2", error.message)));
  }

  #rowAt(address) {
    return this.#waterfall.rows.find((row) => row.address === address);
  }

  #draw(view) {
    const { screen, address } = this.#route;
    const run = screen === "trace" && view.runs.length > 1 ? undefined : runAt(view, address);
    // A trace's only run is shown with all else in the trace. A score may come days later.
    const own = run && view.runs.length > 1 && new Set(run.spans);
    const rows = own ? rowsOf(run, view.rows) : view.rows;
    const timed = rows.filter((row) => row.kind !== "score" && (!own || own.has(row.address)));
    if (!this.#view) {
      fill(this.element, this.#heading, this.#findings, this.#panes);
      this.#showTab("waterfall");
    }
    [this.#view, this.#run] = [view, run];
    document.title = visible(`${(run ?? view).entry.agent} · agent-otel`);
    this.#panes.classList.toggle("no-run", !run);
    this.#finder.search(rows);
    this.#waterfall.show(rows, timed.length ? timed : rows);
    if (run) this.#conversation.show(run, rows);
    refill(this.#chart, run?.chart ?? [], () => run?.chart.length > 1 && drawChart(run.chart));
    refill(this.#totals, view.totals, () => drawTotals(view));
    fill(
      this.#jumps,
      this.#jump("error", "error", isFault),
      this.#jump("warning", "failover", isFailover),
    );
    this.#drawSelected();
  }

  #jump(tone, noun, test) {
    const { length } = this.#waterfall.rows.filter(test);
    return (
      length > 0 &&
      make(
        `button.${tone}`,
        { title: `Next ${noun}`, onclick: () => this.#goTo(test) },
        count(length, noun),
      )
    );
  }

  #showTab(name) {
    this.#panes.dataset.tab = name;
    for (const tab of this.#tabs) tab.ariaSelected = tab.value === name;
    if (this.#waterfall.selected) this.#select(null);
  }

  #goTo(test, direction) {
    const row = this.#waterfall.next(test, direction);
    if (row) this.#select(row);
  }

  #goToMatch(direction) {
    this.#goTo((row) => this.#finder.matches.has(row), direction);
    const range = this.#mark().find((each) => this.#details.contains(each.startContainer));
    const body = this.#details.querySelector(".body");
    if (range)
      body.scrollTop += range.getBoundingClientRect().top - body.getBoundingClientRect().top - 80;
  }

  #search() {
    this.#finder.search(this.#waterfall.rows);
    this.#waterfall.scroller.show();
    this.#drawSelected();
  }

  #select(row) {
    this.#wanted = null;
    this.#waterfall.select(row);
    this.#drawSelected();
    remember(row ? spanLink(row.address) : entryLink((this.#run ?? this.#view).entry));
    if (!row) return;
    this.#reveal(this.#conversation.mark(row.address));
    this.#panes.scrollIntoView({ block: "nearest" });
  }

  /** Scrolls the conversation to a step, unless some of it is in view. */
  #reveal(step) {
    if (!step) return;
    const top = step.offsetTop - this.#reading.scrollTop;
    if (top > this.#reading.clientHeight || top + step.offsetHeight < 0)
      this.#reading.scrollTop += top;
  }

  #drawSelected() {
    const row = this.#waterfall.selected,
      { pattern } = this.#finder;
    const facts = ["address", "time", "tokens", "blocks", "tables", "error", "links"];
    const shown = row && [...facts.map((name) => row[name]), String(pattern)];
    refill(this.#details, shown, () => row && drawDetails(row, pattern, () => this.#select(null)));
    this.#finder.showPosition(row);
    this.#mark();
  }

  #mark() {
    return this.#finder.mark(
      this.#details,
      this.#waterfall.scroller.element,
      this.#conversation.element,
    );
  }
}
