// The live console. Its source is the server, which it asks again every second or so while its tab is in sight.

const POLL_MS = 1000;
let networks = [];

async function request(path, options) {
  const response = await fetch(path, options).catch(error => {
    throw options.signal?.aborted ? error : new Error("The console cannot be reached. Is `m4trix ui` still running?");
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { isFinal: response.status < 500 });
  return response.json();
}
const get = (name, values, signal) => request(`${name}?${new URLSearchParams(present(values))}`, { signal });
const post = (name, values) => request(name, { method: "POST", body: JSON.stringify(present(values)) });

/** Calls `look` until it returns false or the view is left. A slow look is followed by a longer pause. */
async function watch(signal, look, pause = POLL_MS) {
  const sleep = ms => new Promise(resolve => setTimeout(resolve, ms));
  while (!signal.aborted) {
    const began = performance.now();
    try {
      const goesOn = await look();
      if (!signal.aborted) showTrouble(null);
      if (goesOn === false) return;
    } catch (error) {
      if (signal.aborted || error.isFinal) throw error;
      showTrouble(`${error.message} Trying again.`);
    }
    await sleep(Math.max(pause, Math.min(3 * (performance.now() - began), 5000)));
    while (document.hidden && !signal.aborted) await sleep(250);
  }
}

function cancelForm(where) {
  const reason = h("input", { placeholder: "Reason, which its clients see", "aria-label": "Reason" }), outcome = h("span", { role: "status" });
  const form = h("form.tools", { hidden: true, onsubmit }, reason, h("button.danger", "Cancel it"), h("button", { type: "button", onclick: toggle }, "Keep it"));
  const opener = h("button", { onclick: toggle }, "Cancel run…");
  function toggle() {
    opener.hidden = !(form.hidden = !form.hidden);
    reason.focus();
  }
  async function onsubmit(event) {
    event.preventDefault();
    form.inert = true;
    try {
      await post("cancel", { ...idsOf(where), reason: reason.value });
      form.hidden = true;
      fill(outcome, "The cancellation is stored.");
    } catch (error) {
      fill(outcome, h("span.problem", error.message));
    }
    form.inert = false;
  }
  return [opener, form, outcome];
}

const source = {
  now: Date.now,
  has: () => true,
  watch,
  run: (where, signal) => get("run", idsOf(where), signal),
  entries: (run, events, effects, signal) => get("entries", { ...idsOf(run), event: events.at(-1)?.id, effect: effects.at(-1)?.position }, signal),
  entry: (run, entry) => get("entry", { ...idsOf(run), ...entry.position ? { effect: entry.position } : { event: entry.id } }),
  search: (where, signal) => get("search", { ...sessionOf(where), q: where.q }, signal),
  listSession: (element, where, signal) => listRuns(element, "session", where, () => ({ ...where, anonymous: !where.principal, children: true }), signal),
  /** Gives a function that keeps a run's button and open questions up to date. */
  controls(where, actions, element, signal) {
    const show = questionList(element);
    if (networks.length) fill(actions, cancelForm(where)).hidden = true;
    return async info => {
      actions.hidden = !isUnfinished(info);
      show(isUnfinished(info) ? (await get("questions", idsOf(where), signal)).questions : []);
    };
  },
};

watch(new AbortController().signal, async () => {
  const about = await get("about", {});
  networks = about.networks;
  const tabs = { runs: "Runs", questions: "Questions", usage: "Usage", ...networks.length && { network: "Network" } };
  fill(document.querySelector("header"), h("b", "m4trix"),
    h("nav", Object.entries(tabs).map(([view, name]) => h("a", { href: address(view) }, name))),
    h("span.dim.wide", about.db, !networks.length && " · read-only"));
  route({ runs: runsView, run: runView, session: sessionView, questions: questionsView, usage: usageView, network: networkView }, "runs");
  return false;
}).catch(error => showTrouble(error.message));
