// From a run's events and effect log to a tree: invocations, with their steps and events inside them.

const placeOf = id => Number(id.slice(id.lastIndexOf("-") + 1));
const tokenOf = id => id.slice(0, id.lastIndexOf("-"));
const SPAN_KINDS = new Set(["step", "tool", "child", "request", "wait", "sleep", "compaction"]);

/**
 * Returns `roots`, the `lanes` by agent, and `items` by the id of each event and the position of each effect.
 * An item has a `kind`, a `name`, a `start`, an `end`, and perhaps a `state`, a `parent` and `children`.
 */
function buildTree(info, events, effects) {
  const roots = [], items = new Map(), invocations = new Map(), begun = new Map(), publishers = new Map();
  const byPlace = new Map(events.map(event => [placeOf(event.id), event])), lanes = new Map([[null, []]]);
  const now = info.ended ?? Math.max(source.now(), events.at(-1)?.at ?? 0);

  function add(parent, item) {
    item.parent = parent;
    (parent ? parent.children ??= [] : roots).push(item);
    if (!lanes.has(item.agent)) lanes.set(item.agent, []);
    lanes.get(item.agent).push(item);
    return item;
  }
  function invocation(agent, place, at) {
    const id = `${place} ${agent}`, trigger = byPlace.get(place);
    if (!invocations.has(id)) {
      const start = Math.min(trigger?.at ?? at, at);
      invocations.set(id, add(null, { id, kind: "agent", name: agent, agent, trigger, start, end: at, order: place + 0.5 }));
    }
    return invocations.get(id);
  }

  for (const effect of effects) {
    const { agent, kind, at, position } = effect, owner = invocation(agent, effect.trigger, at);
    const parent = begun.get(`${owner.id} ${effect.parent}`) ?? owner, id = `${owner.id} ${effect.id}`;
    let item;
    if (effect.state) {
      if (!(item = begun.get(id))) continue;
      item.ends.push(effect);
      const state = effect.child?.status ?? ((kind === "wait" || kind === "request") && effect.state === "failed" ? "timed-out" : effect.state);
      Object.assign(item, { end: at, child: effect.child, state: state === "succeeded" ? "completed" : state === "retried" ? null : state });
    } else if (kind === "attempt") {
      owner.attempts = effect.number;
      item = add(owner, { id: String(position), kind, agent, name: String(effect.number), start: at, end: at, order: position });
    } else if (SPAN_KINDS.has(kind)) {
      const name = kind === "sleep" ? "" : kind === "wait" ? "for an answer" : effect.name || byPlace.get(effect.event)?.name || "";
      begun.set(id, item = add(parent, { id: String(position), kind, agent, name, start: at, end: at, order: position, effect, ends: [] }));
    }
    if (effect.event) publishers.set(effect.event, item ?? parent);
    if (item) items.set(String(position), item);
  }
  // The log leaves out the end of a request if its invocation finished at once. Its last reply says when that was.
  const lastReplies = new Map(events.filter(event => event.correlation).map(event => [event.correlation, event]));
  for (const item of begun.values()) {
    const request = item.kind === "request" && !item.state && byPlace.get(item.effect.event), reply = request && lastReplies.get(request.correlation);
    if (reply && reply !== request) Object.assign(item, { end: reply.at, state: "completed" });
  }
  // Any other with no end is still going on, or was when the step or the run that it is in ended.
  for (const item of begun.values()) {
    if (item.state) continue;
    const isOver = item.parent.kind !== "agent" && !isUnfinished({ status: item.parent.state });
    item.end = isOver ? item.parent.end : now;
    item.state = isOver || info.ended ? "unfinished" : item.kind === "wait" || item.kind === "sleep" ? "waiting" : info.status;
  }

  for (const event of events) {
    const place = placeOf(event.id), isOurs = event.cause && tokenOf(event.cause) === tokenOf(event.id);
    const isFailure = event.name === "m4trix:run.failed" || event.name === "m4trix:agent.error";
    const failure = isFailure ? JSON.parse(event.json) : null, agent = event.agent ?? failure?.agentId ?? null;
    const owner = agent === null ? null : isOurs ? invocation(agent, placeOf(event.cause), event.at)
      : (isFailure && roots.findLast(each => each.agent === agent)) || invocation(agent, place, event.at);
    const item = { id: event.id, kind: "event", name: event.name, agent, event, start: event.at, end: event.at, order: owner ? Infinity : place };
    if (isFailure) item.state = (owner ?? item).state = "failed";
    if (isFailure) item.failure = (owner ?? item).failure = { ...failure.error, endsRun: event.name === "m4trix:run.failed" };
    items.set(event.id, add(publishers.get(place) ?? owner, item));
  }

  const inOrder = (a, b) => a.start - b.start || (a.order === b.order ? 0 : a.order - b.order);
  for (const item of begun.values()) item.children?.sort(inOrder);
  // An invocation's own start is not stored. An agent takes one event at a time, so it is when both were ready.
  const freeAt = new Map();
  for (const item of roots.sort((a, b) => a.order - b.order)) {
    if (item.kind !== "agent") continue;
    items.set(item.id, item);
    item.children?.sort(inOrder);
    for (const child of item.children ?? []) {
      item.end = Math.max(item.end, child.end);
      if (isUnfinished({ status: child.state })) item.state ??= child.state;
    }
    item.start = Math.min(Math.max(item.start, freeAt.get(item.agent) ?? 0), item.children?.[0].start ?? item.end);
    freeAt.set(item.agent, item.end);
  }
  const start = Math.floor(info.started), end = roots.reduce((last, item) => Math.max(last, item.end), now);
  return { roots: roots.sort(inOrder), items, lanes, start, end: Math.max(end, start + 1) };
}

const triesOf = item => (item.ends?.filter(end => end.state === "retried").length ?? 0) + 1;
