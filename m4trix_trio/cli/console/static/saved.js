// The page that `inspect --html` writes. Its source is the session that it holds.

const HITS_SHOWN = 200, saved = new Map();
for (const line of document.getElementById("saved").textContent.split("\n").filter(Boolean)) {
  const [kind, id, value] = JSON.parse(line);
  if (!saved.has(id)) saved.set(id, { events: [], effects: [] });
  kind === "info" ? saved.get(id).info = value : saved.get(id)[kind].push(value);
}
const savedRuns = [...saved.values()].filter(run => run.info), home = sessionOf(savedRuns[0].info);

const source = {
  now: () => 0,
  has: run => run.session === home.session,
  watch: (signal, look) => look(),
  run(where) {
    if (!saved.get(where.run)?.info) throw new Error("This page does not have that run.");
    return saved.get(where.run).info;
  },
  entries(info, events, effects) {
    const run = saved.get(info.run);
    return { events: run.events.slice(events.length), effects: run.effects.slice(effects.length) };
  },
  listSession: element => fill(element, runsTable(savedRuns.map(run => run.info).reverse())),
  search({ q }) {
    const needles = [q, JSON.stringify(q).slice(1, -1)].map(each => each.toLowerCase()), hits = [];
    for (const { info, events, effects } of savedRuns) {
      const steps = effects.filter(each => ["step", "tool", "child"].includes(each.kind));
      for (const entry of [...events, ...steps, { json: info.error ?? "", at: info.ended }]) {
        const text = `${entry.name ?? ""} ${entry.json}`, lowered = text.toLowerCase(), needle = needles.find(each => lowered.includes(each));
        if (!needle) continue;
        if (hits.length === HITS_SHOWN) return { hits, hasMore: true };
        const start = lowered.indexOf(needle), end = start + needle.length;
        const excerpt = [text.slice(Math.max(start - 50, 0), start), text.slice(start, end), text.slice(end, end + 120)];
        hits.push({ run: info.run, item: entry.position ?? entry.id, at: entry.at, excerpt });
      }
    }
    return { hits };
  },
};

fill(document.querySelector("header"), h("b", "m4trix"), h("nav", h("a", { href: address("session") }, "Runs")), h("span.dim", "A saved session"));
route({
  session: (main, where, signal) => sessionView(main, { ...where, ...home }, signal),
  run: (main, where, signal) => runView(main, { run: savedRuns.at(-1).info.run, ...where, ...home }, signal),
}, savedRuns.length === 1 ? "run" : "session");
