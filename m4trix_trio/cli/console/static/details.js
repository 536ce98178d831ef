// The pane that shows one item of a timeline in full.

/** The item, with the whole of any value that came cut. `select` goes to another item by its id. */
async function detailsOf(item, info, tree, select) {
  const whole = async entry => parseExactly((entry.isCut ? await source.entry(info, entry) : entry).json);
  const section = (title, ...content) => [h("h4", title), content];
  const jump = event => event && h("button.link", { onclick: () => select(event.id) }, event.name);
  const { event, effect, kind } = item, parts = [];

  if (item.failure) {
    const { name, message, endsRun } = item.failure;
    parts.push(section("Cause", h("pre.cause", (endsRun && info.error) || `${name}: ${message}`)));
  }
  if (event) parts.push(section("Payload", jsonView(await whole(event))));
  if (item.trigger) parts.push(section("Trigger", jsonView(await whole(item.trigger))));
  if (kind === "attempt") parts.push(h("p.dim", "The invocation ran again from its top, after a restart or a long wait. Finished steps gave their stored results."));
  if (kind === "tool") parts.push(section("Arguments", jsonView((await whole(effect))?.arguments ?? null)));
  if (kind === "child") parts.push(section("Input", jsonView((await whole(effect))?.payload ?? null)));
  const childsCause = item.child && info.children.find(each => each.run === item.child.run)?.cause;
  let tries = 0;
  for (const end of item.ends ?? []) {
    const value = await whole(end);
    if (end.state === "cancelled") parts.push(h("p.dim", `Given up after ${duration(end.at - item.start)}.`));
    else if (childsCause) parts.push(section("Cause", h("pre.cause", childsCause)));
    else if (end.child) parts.push(section("Result", jsonView((value.terminal ?? value.end).payload)));
    else if (end.state === "succeeded" && (kind === "step" || kind === "tool")) parts.push(section("Result", jsonView(value)));
    else if (Array.isArray(value) && end.state !== "succeeded") {
      const title = end.state === "retried" ? `Try ${++tries} failed at +${duration(end.at - tree.start)}` : "Cause";
      parts.push(section(title, h("pre.cause", `${value[0]}: ${value[1]}`)));
    }
  }
  return [
    h("h3", h("span.dim", kind, " "), item.name, " ", item.state && badge(item.state)),
    facts([
      ["Agent", kind !== "agent" && item.agent],
      ["At", h("span", { title: when(item.start) }, `+${duration(item.start - tree.start)}`)],
      ["Took", !event && kind !== "attempt" && !isUnfinished({ status: item.state }) && duration(item.end - item.start)],
      ["Tries", triesOf(item) > 1 && triesOf(item)],
      ["Attempts", item.attempts],
      ["Deadline", effect?.deadline && when(effect.deadline)],
      ["Caused by", jump(item.trigger ?? tree.items.get(event?.cause)?.event)],
      ["Channels", event?.channels.join(", ")],
      ["Answered by", event?.by],
      ["Child run", item.child && runLink(item.child)],
    ]),
    parts,
  ];
}
