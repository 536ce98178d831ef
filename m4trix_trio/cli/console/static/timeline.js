// One run: a chart with a lane for each agent, and under it a row for each item. Only the rows in sight exist.

const ROW = 26, LANE = 26, SPARE_ROWS = 8;
/** Browsers limit an element's height, so beyond this a pixel of scrolling stands for more than one. */
const MOST_PIXELS = 8e6;
/** A run with more entries is not drawn again only because time has passed. */
const MOST_REDRAWN = 5000;

function timeline(selectedId, signal) {
  let info, tree, rows = [], zoom = null, onlyFailures = false, hasShown = false, shown, version;
  const closed = new Set(), hiddenLanes = new Set();
  const names = h("div.names"), canvas = h("canvas"), brush = h("div.brush", { hidden: true }), axis = h("div.axis");
  const inSight = h("div.in-sight"), spacer = h("div"), pane = h("aside.card"), total = h("span.dim.grow");
  const list = h("div.rows", { tabindex: 0, role: "tree", "aria-label": "Timeline", onscroll: drawRows, onkeydown: onKey }, inSight, spacer);
  const reset = h("button", { hidden: true, onclick: () => { zoom = null; draw(); } }, "Zoom out");
  const element = h("div.timeline",
    h("div.card.lanes", names, h("div.plot", { title: "Click to select, or drag to zoom", onpointerdown: onDrag }, canvas, brush, axis)),
    h("div.split", h("div.card", h("div.tools", total, reset,
      h("label", h("input", { type: "checkbox", onchange: event => { onlyFailures = event.target.checked; draw(); } }), "Failures"),
      h("button", { onclick: () => { closed.size ? closed.clear() : tree.roots.forEach(each => closed.add(each.id)); draw(); } }, "Fold")), list), pane));

  const range = () => zoom ?? [tree.start, tree.end];
  const part = at => Math.min(Math.max((at - range()[0]) / (range()[1] - range()[0]), 0), 1);
  const isInRange = item => item.end >= range()[0] && item.start <= range()[1];
  const hasFailure = item => item.state === "failed" || triesOf(item) > 1 || item.children?.some(hasFailure);
  const colorOf = item => item.state === "failed" ? "failed" : { wait: "waiting", sleep: "waiting", request: "waiting", compaction: "step" }[item.kind] ?? item.kind;
  const stretch = () => Math.max((rows.length * ROW - list.clientHeight) / (MOST_PIXELS - list.clientHeight), 1);

  function draw() {
    rows = [];
    const visit = (item, depth) => {
      if (hiddenLanes.has(item.agent) || (zoom && !isInRange(item)) || (onlyFailures && !hasFailure(item))) return;
      item.depth = depth;
      rows.push(item);
      if (!closed.has(item.id)) item.children?.forEach(child => visit(child, depth + 1));
    };
    tree.roots.forEach(item => visit(item, 0));
    reset.hidden = !zoom;
    total.textContent = counted(rows.length, "row");
    list.style.height = `${Math.max(rows.length, 6) * ROW}px`;
    spacer.style.height = `${Math.min(rows.length * ROW, MOST_PIXELS)}px`;
    drawLanes();
    drawRows();
  }

  function drawLanes() {
    const toggle = agent => { hiddenLanes.delete(agent) || hiddenLanes.add(agent); draw(); };
    fill(names, [...tree.lanes.keys()].map(agent => h("button.lane",
      { "aria-pressed": String(!hiddenLanes.has(agent)), title: "Show or hide its rows", onclick: () => toggle(agent) }, agent ?? "outside")));
    const height = tree.lanes.size * LANE, width = canvas.clientWidth, pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio }).style.height = `${height}px`;
    pen.scale(devicePixelRatio, devicePixelRatio);
    const use = name => { pen.fillStyle = style.getPropertyValue(`--${name}`); }, x = at => Math.round(part(at) * (width - 3));
    use("line");
    for (let tick = 0; tick <= 4; tick++) pen.fillRect(Math.round(tick / 4 * (width - 1)), 0, 1, height);
    [...tree.lanes.values()].forEach((items, lane) => {
      // Many items may fall on the same pixels, which are painted once.
      const layers = Object.fromEntries(["agent", "step", "child", "tool", "waiting", "event", "attempt", "failed"].map(name => [name, new Map()]));
      for (const item of items) {
        if (!isInRange(item)) continue;
        const layer = layers[item.kind === "agent" ? "agent" : colorOf(item)], left = x(item.start);
        layer.set(left, Math.max(layer.get(left) ?? 0, x(item.end) - left - 1, 3));
      }
      for (const [name, bars] of Object.entries(layers)) {
        const inset = { agent: 3, event: 3, attempt: 1 }[name] ?? 7;
        use(name);
        bars.forEach((length, left) => pen.fillRect(left, lane * LANE + inset, length, LANE - 2 * inset));
      }
    });
    const [from, to] = range();
    fill(axis, [0, 1, 2, 3, 4].map(tick => h("span", duration(from - tree.start + (to - from) * tick / 4))));
  }

  function drawRows() {
    const top = list.scrollTop * stretch(), first = Math.max(Math.floor(top / ROW) - SPARE_ROWS, 0);
    inSight.style.top = `${list.scrollTop + first * ROW - top}px`;
    fill(inSight, rows.slice(first, first + Math.ceil(list.clientHeight / ROW) + 2 * SPARE_ROWS).map(drawRow));
  }

  function drawRow(item) {
    const isOpen = !closed.has(item.id), isSelected = item === tree.items.get(selectedId);
    const preview = item.trigger ? `on ${item.trigger.name}` : (item.event ?? item.effect)?.json.slice(0, 200).replace(/^null$|^\{"(id|contextId)":(null|"[^"]*"),"\w+":(.*?)\}?$/, "$3");
    const left = part(item.start) * 100;
    return h(`div.row.${item.state === "failed" ? "failed" : ""}`,
      { role: "treeitem", "aria-level": item.depth + 1, "aria-selected": String(isSelected), "aria-expanded": item.children && String(isOpen), onclick: () => select(item.id) },
      h("div.label", { style: { paddingLeft: `${item.depth * 14}px` } },
        h("span.twist", { onclick: () => fold(item, isOpen) }, item.children && (isOpen ? "▾" : "▸")),
        item.kind !== "agent" && item.kind !== "event" && h("span.dim", item.kind), h(item.kind === "agent" ? "b.name" : "span.name", item.name),
        item.state && item.state !== "completed" && badge(item.state),
        triesOf(item) > 1 && h("span.badge.waiting", `${triesOf(item)} tries`), item.attempts && h("span.badge.waiting", `${item.attempts} attempts`),
        h("span.preview", preview)),
      h("div.took", !item.event && item.kind !== "attempt" && duration(item.end - item.start)),
      h("div.track", h("i", { style: { left: `${left}%`, width: `${part(item.end) * 100 - left}%`, background: `var(--${colorOf(item)})` } })));
  }

  function fold(item, closes) {
    if (item.children) closes ? closed.add(item.id) : closed.delete(item.id);
    draw();
  }

  function select(id) {
    const item = tree.items.get(id);
    if (!item) return;
    selectedId = id;
    hasShown = true;
    const [view, query] = location.hash.slice(1).split("?");
    history.replaceState(null, "", address(view, { ...Object.fromEntries(new URLSearchParams(query)), item: id }));
    reveal(item);
    drawPane();
  }

  function reveal(item) {
    if (!rows.includes(item)) {
      for (let each = item.parent; each; each = each.parent) closed.delete(each.id);
      hiddenLanes.delete(item.agent);
      if (!isInRange(item)) zoom = null;
      draw();
    }
    const top = rows.indexOf(item) * ROW, seen = list.scrollTop * stretch();
    if (top < seen || top + ROW > seen + list.clientHeight) list.scrollTop = (top - list.clientHeight / 2) / stretch();
    drawRows();
  }

  async function drawPane() {
    const item = tree.items.get(selectedId), wanted = item && `${item.id} ${item.state} ${item.ends?.length} ${item.attempts} ${info.status}`;
    if (!item || wanted === shown) return;
    shown = wanted;
    const content = await detailsOf(item, info, tree, select).catch(error => h("p.problem", error.message));
    if (shown === wanted) fill(pane, content);
  }

  function onKey(event) {
    const item = tree.items.get(selectedId), page = Math.floor(list.clientHeight / ROW);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity }[event.key];
    if (step) select(rows[Math.min(Math.max(rows.indexOf(item) + step, 0), rows.length - 1)]?.id);
    else if (item && (event.key === "ArrowLeft" || event.key === "ArrowRight")) fold(item, event.key === "ArrowLeft");
    else return;
    event.preventDefault();
  }

  function onDrag(down) {
    const plot = down.currentTarget, box = canvas.getBoundingClientRect(), [from, to] = range();
    const ends = event => [down, event].map(each => Math.min(Math.max(each.clientX - box.left, 0), box.width)).sort((a, b) => a - b);
    const timeAt = x => from + (to - from) * x / box.width;
    plot.onpointermove = event => {
      const [left, right] = ends(event);
      brush.hidden = false;
      Object.assign(brush.style, { left: `${left}px`, width: `${right - left}px` });
    };
    plot.onpointerup = plot.onpointercancel = event => {
      plot.onpointermove = plot.onpointerup = plot.onpointercancel = null;
      brush.hidden = true;
      if (event.type === "pointercancel") return;
      const [left, right] = ends(event), at = timeAt(left);
      if (right - left > 5) {
        zoom = [at, Math.max(timeAt(right), at + 1)];
        return draw();
      }
      // The nearest, and of those under the pointer the shortest.
      const distance = item => Math.max(item.start - at, at - item.end, (to - from) * 3 / box.width) + (item.end - item.start) / 1e6;
      const lane = [...tree.lanes.values()][Math.floor((down.clientY - box.top) / LANE)];
      if (lane?.length) select(lane.reduce((best, item) => distance(item) < distance(best) ? item : best).id);
    };
    plot.setPointerCapture(down.pointerId);
  }

  const redraw = () => tree && requestAnimationFrame(() => { drawLanes(); drawRows(); });
  addEventListener("resize", redraw, { signal });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw, { signal });

  /** `isWhole` says that all that is stored has been read. Until one is chosen, it shows the first failure. */
  function update(newInfo, events, effects, isWhole) {
    if (tree && !newInfo.ended && element.matches(":active")) return;  // new rows would lose the click
    const newVersion = `${events.length} ${effects.length} ${newInfo.status} ${isWhole}`;
    if (newVersion === version && events.length + effects.length > MOST_REDRAWN) return;
    version = newVersion;
    const follows = info && !info.ended && list.scrollTop > 0 && list.scrollTop + list.clientHeight >= list.scrollHeight - 2;
    tree = buildTree(info = newInfo, events, effects);
    draw();
    if (follows) list.scrollTop = list.scrollHeight;
    if (!hasShown && (isWhole || tree.items.has(selectedId))) {
      hasShown = true;
      const item = tree.items.get(selectedId) ?? rows.find(row => row.state === "failed" && row.kind !== "agent") ?? rows[0];
      if (item) { selectedId = tree.items.has(selectedId) ? selectedId : item.id; reveal(item); }
    }
    drawPane();
  }
  return { element, update };
}
