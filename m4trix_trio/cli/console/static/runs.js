// The list of runs. Its filters are in the address, so a list can be reloaded and gone back to.

const STATUSES = ["running", "waiting", "completed", "failed", "cancelled"];
const AGES = { "": "Any time", 900: "Last 15 minutes", 3600: "Last hour", 86400: "Last 24 hours", 604800: "Last 7 days", 2592000: "Last 30 days" };

function listRuns(element, view, where, query, signal) {
  const draw = whenChanged(({ runs, cursor }) => fill(element, runsTable(runs), h("p.pages",
    where.before && h("a", { href: address(view, { ...where, before: null }) }, "← Newest"),
    cursor && h("a", { href: address(view, { ...where, before: cursor }) }, "Older →"))));
  return watch(signal, async () => {
    draw(await get("runs", query(), signal));
    return !where.id;  // looking an id up goes through all runs
  });
}

function runsView(main, where, signal) {
  document.title = "Runs";
  const go = changes => { location.hash = address("runs", { ...where, before: null, id: null, ...changes }); };
  const chosen = where.status?.split(",") ?? [], results = h("div");
  const toggled = status => STATUSES.filter(each => chosen.includes(each) !== (each === status)).join();
  const text = (name, label) => h("input", { type: "search", name, value: where[name], placeholder: label, "aria-label": label,
    onchange: event => name === "id" ? location.hash = address("runs", { id: event.target.value.trim() }) : go({ [name]: event.target.value, ...name === "principal" && { anonymous: null } }) });
  const check = (name, label, also) => h("label", h("input", { type: "checkbox", name, checked: name in where, onchange: event => go({ [name]: event.target.checked, ...also }) }), label);
  const moment = (name, label) => {
    const apply = ({ target }) => target.value !== (where[name] ?? "") && go({ [name]: target.value, age: null });
    return h("label.dim", label, h("input", { type: "datetime-local", value: where[name], onblur: apply, onkeydown: event => event.key === "Enter" && apply(event) }));
  };
  fill(main,
    h("div.filters", STATUSES.map(status => h("button", { "aria-pressed": String(chosen.includes(status)), onclick: () => go({ status: toggled(status) }) }, status)),
      check("children", "Child runs"), check("anonymous", "No principal", { principal: null }), h("span.grow"), text("id", "Find a run by its id")),
    h("div.filters", text("principal", "Principal"), text("session", "Session"),
      h("select", { "aria-label": "Started", onchange: event => go({ age: event.target.value, from: null, to: null }) },
        Object.entries(AGES).sort(([a], [b]) => a - b).map(([value, name]) => h("option", { value, selected: value === (where.age ?? "") }, name))),
      moment("from", "From"), moment("to", "To")),
    results);
  const time = text => text && Math.max(Date.parse(text), 0);
  return listRuns(results, "runs", where, () => ({ ...where, since: where.age ? Date.now() - where.age * 1000 : time(where.from), until: time(where.to) }), signal);
}
