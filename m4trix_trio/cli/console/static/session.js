// The views that a live console and a saved page share. They read from `source`, which each of those supplies.

const runLink = run => source.has(run) ? h("a", { href: address("run", idsOf(run)), title: run.run }, shortId(run.run)) : shortId(run.run);
const sessionLink = run => source.has(run) ? h("a", { href: address("session", sessionOf(run)), title: run.session }, shortId(run.session)) : shortId(run.session);

function runsTable(runs) {
  if (!runs.length) return h("p.card.empty", "No runs fit.");
  const headings = [["Status"], ["Run", "id"], ["Started"], ["Took", "number.wide"], ["Session", "id.wide"], ["Principal", "id.wide"], ["Tokens", "number.wide"], ["Cost", "number.wide"], ["Cause", "rest.wide"]];
  return table(headings, runs.map(run => [
    badge(run.status), [run.parentId && h("span.dim", { title: "A child run" }, "↳ "), runLink(run)], when(run.started),
    run.ended && duration(run.ended - run.started), sessionLink(run), run.principal,
    run.usage.totalTokens > 0 && count(run.usage.totalTokens), run.usage.costUsd > 0 && dollars(run.usage.costUsd),
    h("span", { title: run.cause }, run.cause ?? run.kind),
  ]));
}

function searchBox(where) {
  const input = h("input", { type: "search", name: "q", value: where.q, placeholder: "Search this session", "aria-label": "Search this session" });
  const onsubmit = event => { event.preventDefault(); location.hash = address("session", { ...sessionOf(where), q: input.value }); };
  return h("form", { role: "search", onsubmit }, input);
}

async function sessionView(main, where, signal) {
  document.title = `Session ${where.session}`;
  const results = h("div");
  fill(main, h("div.title", h("h1", h("span.dim", "Session "), where.session, where.principal && h("span.dim", ` of ${where.principal}`)), searchBox(where)), results);
  if (!where.q) return source.listSession(results, where, signal);
  fill(results, h("p.card.empty", "Searching…"));
  const { hits, hasMore } = await source.search(where, signal);
  fill(results, h("p.dim", hasMore ? `These are the first ${hits.length} hits. Give more text to narrow them.` : counted(hits.length, "hit")),
    hits.length > 0 && h("div.card", hits.map(({ run, item, at, excerpt: [before, found, after] }) =>
      h("a.hit", { href: address("run", { ...sessionOf(where), run, item }) },
        h("span.dim", `${when(at)} · ${shortId(run)}`), h("code", before, h("mark", found), after)))));
}

async function runView(main, where, signal) {
  document.title = `Run ${shortId(where.run ?? "")}`;
  const [heading, actions, summary, note, questions, family] = ["h1", "div", "div", "p.dim.note", "div", "div"].map(tag => h(tag));
  const chart = timeline(where.item, signal), events = [], effects = [];
  const describe = whenChanged(info => {
    if (!heading.isConnected) fill(main, h("div.title", heading, actions, searchBox(where)), summary, questions, note, chart.element, family);
    const { usage } = info;
    fill(heading, h("span.dim", "Run "), info.run, " ", badge(info.status));
    fill(summary, facts([
      ["Session", sessionLink(info)], ["Principal", info.principal],
      ["Parent", info.parent ? runLink(info.parent) : info.parentId && `${shortId(info.parentId)} (deleted)`],
      ["Started", when(info.started)], ["Took", info.ended && duration(info.ended - info.started)],
      ["Tokens", usage.totalTokens > 0 && `${count(usage.inputTokens)} in, ${count(usage.outputTokens)} out`],
      ["Cost", usage.costUsd > 0 && dollars(usage.costUsd)], ["Models", Object.keys(usage.byModel).join(", ")], ["Failure", info.kind],
    ]), info.error && h("details.card.failure", h("summary", info.cause), h("pre.cause", info.error)));
    fill(family, info.children.length > 0 && [h("h2", info.hasMoreChildren ? `The first ${info.children.length} child runs` : "Child runs"), runsTable(info.children)]);
  });
  const decorate = source.controls?.(where, actions, questions, signal);

  await source.watch(signal, async () => {
    // The run is read first. If it had ended by then, the entries that follow are all that it has.
    const info = await source.run(where, signal);
    describe(info);
    let drawn = events.length + effects.length;
    for (let page; (page = await source.entries(info, events, effects, signal)).events.length + page.effects.length;) {
      page.events.forEach(each => events.push(each));
      page.effects.forEach(each => effects.push(each));
      if (page.events.length > 100) note.textContent = `Reading: ${counted(events.length, "event")} so far…`;
      if (page.events.length + page.effects.length > 500 && events.length + effects.length > 4 * drawn) {
        chart.update(info, events, effects, false);
        drawn = events.length + effects.length;
      }
    }
    chart.update(info, events, effects, true);
    note.textContent = effects.length ? ""
      : `This run has only its ${counted(events.length, "event")}. Steps, tool calls and attempts are stored only under recover=True, and saved in a page only with --private.`;
    await decorate?.(info);
    return isUnfinished(info);
  });
}
