// Usage over time, in hours or days of the browser's time zone.

const MEASURES = { totalTokens: "Tokens", costUsd: "Cost", runs: "Runs" }, SPANS = { 1: "24 hours", 7: "7 days", 30: "30 days", 90: "90 days" };
const MODEL_COLORS = ["step", "tool", "child", "waiting", "completed", "event"];

/** The start of each bar, and then the end of the last. */
function barEdges(days) {
  const bars = days === 1 ? 24 : days, now = new Date(), hour = new Date(now).setMinutes(0, 0, 0);
  return Array.from({ length: bars + 1 }, (_, index) => days === 1
    ? hour + (index + 1 - bars) * 3600e3 : +new Date(now.getFullYear(), now.getMonth(), now.getDate() + index + 1 - bars));
}

function drawUsage(periods, edges, measure) {
  const bars = edges.slice(1).map(() => new Map()), models = new Map(), runs = new Map();
  const add = (sums, key, amount) => sums.set(key, (sums.get(key) ?? 0) + amount);
  for (const [index, period] of periods.entries()) {
    const bar = bars[index];
    for (const [status, number] of Object.entries(period.runs)) {
      add(runs, status, number);
      if (measure === "runs") add(bar, status, number);
    }
    for (const [model, usage] of period.models) {
      if (!models.has(model)) models.set(model, new Map());
      for (const [name, amount] of Object.entries(usage)) add(models.get(model), name, amount);
      if (measure !== "runs") add(bar, model, usage[measure]);
    }
  }
  const sum = values => [...values].reduce((a, b) => a + b, 0), total = name => sum([...models.values()].map(each => each.get(name)));
  const names = [...models.keys()].sort((a, b) => models.get(b).get("totalTokens") - models.get(a).get("totalTokens"));
  const series = measure === "runs" ? STATUSES.filter(each => runs.has(each)) : names, label = name => name ?? "no model named";
  const background = name => `var(--${measure === "runs" ? name : MODEL_COLORS[names.indexOf(name) % MODEL_COLORS.length]})`;
  const word = measure === "costUsd" ? dollars : count, most = Math.max(...bars.map(bar => sum(bar.values())));
  const local = at => when(at).slice(0, 16), tick = at => edges[1] - edges[0] > 3600e3 ? when(at).slice(5, 10) : when(at).slice(11, 16);
  const figures = ["inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens", "totalTokens"];
  return [
    h("div.card.figures", facts([["Runs", count(sum(runs.values()))], ["Failed", count(runs.get("failed") ?? 0)], ["Tokens", count(total("totalTokens"))], ["Cost", dollars(total("costUsd"))]])),
    h("div.card.chart", h("div.tools", h("span.dim.grow", `At most ${word(most)}`), series.map(name => h("span", h("i.swatch", { style: { background: background(name) } }), label(name)))),
      h("div.bars", bars.map((bar, index) => {
        const title = [local(edges[index]), ...[...bar].map(([name, amount]) => `${label(name)}: ${word(amount)}`)].join("\n");
        return h("a", { title, href: address("runs", { from: local(edges[index]).replace(" ", "T"), to: local(edges[index + 1]).replace(" ", "T"), children: true }) },
          series.map(name => h("i", { style: { height: `${100 * (bar.get(name) ?? 0) / (most || 1)}%`, background: background(name) } })));
      })),
      h("div.axis", [0, bars.length >> 1, bars.length - 1].map(index => h("span", tick(edges[index]))))),
    names.length > 0 && table([["Model", "id"], ["Input", "number.wide"], ["Output", "number.wide"], ["Cache read", "number.wide"], ["Cache write", "number.wide"], ["Total", "number"], ["Cost", "number"]],
      names.map(name => [label(name), ...figures.map(each => count(models.get(name).get(each))), dollars(models.get(name).get("costUsd"))])),
  ];
}

function usageView(main, where, signal) {
  document.title = "Usage";
  const chosen = { days: Object.hasOwn(SPANS, where.days) ? where.days : "7", measure: Object.hasOwn(MEASURES, where.measure) ? where.measure : "totalTokens" };
  const choices = (name, labels) => Object.entries(labels).map(([value, label]) =>
    h("button", { "aria-pressed": String(chosen[name] === value), onclick: () => { location.hash = address("usage", { ...chosen, [name]: value }); } }, label));
  const results = h("div"), progress = h("span.dim.grow", { role: "status" });
  const draw = whenChanged(([periods, edges]) => fill(results, drawUsage(periods, edges, chosen.measure)));
  async function look(recount) {
    for (let left = 1; left; recount = false) {
      const edges = barEdges(Number(chosen.days)), usage = await get("usage", { edges, recount }, signal);
      draw([usage.bars, edges]);
      progress.textContent = (left = usage.left) ? `Adding up: ${Math.floor(100 - 100 * left)}%` : "";
    }
  }
  const recount = h("button", { title: "Read every run again, as after deleting sessions", onclick: () => look(true).catch(error => signal.aborted || showTrouble(error.message)) }, "Recount");
  fill(main, h("div.filters", choices("measure", MEASURES), progress, choices("days", SPANS), recount), results);
  return watch(signal, look, 5000);
}
