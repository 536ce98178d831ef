// A network, drawn from the top down in the order in which events can reach its parts.
// Nodes stand on the even levels. An edge has a stop on each level that it crosses, and its first stop holds its label.

const NODE_HEIGHT = 34, LEVEL_HEIGHT = 58, GAP = 28, LETTER = 7.5, LABEL_LINES = 3;

/** Gives each node its level, and marks the edges that close a cycle, which are laid out backward. */
function assignLevels(nodes, edges) {
  const finished = new Set(), path = new Set();
  const visit = node => {
    if (finished.has(node)) return;
    path.add(node);
    for (const edge of edges) if (edge.from === node && !(edge.isBack = path.has(edge.to))) visit(edge.to);
    path.delete(node);
    finished.add(node);
  };
  nodes.forEach(visit);
  for (const node of [...finished].reverse()) {
    node.level = Math.max(0, ...edges.filter(edge => edge.to === node && !edge.isBack).map(edge => edge.from.level + 2));
  }
}

function layOut(network) {
  const nodes = network.nodes.map(node => ({ ...node, width: node.name.length * LETTER + 36, above: [] }));
  const byId = new Map(nodes.map(node => [node.id, node])), levels = [];
  const edges = network.edges.map(edge => ({ ...edge, from: byId.get(edge.from), to: byId.get(edge.to) }));
  assignLevels(nodes, edges);
  for (const edge of edges) {
    const [top, bottom] = edge.isBack ? [edge.to, edge.from] : [edge.from, edge.to], { events } = edge;
    edge.lines = events.length > LABEL_LINES ? [...events.slice(0, LABEL_LINES - 1), `and ${events.length - LABEL_LINES + 1} more`] : events;
    edge.stops = [top];
    for (let level = top.level + 1; level < bottom.level; level++) {
      const width = level === top.level + 1 ? Math.max(0, ...edge.lines.map(each => each.length * LETTER)) : 0;
      edge.stops.push({ level, width, above: [edge.stops.at(-1)] });
    }
    bottom.above.push(edge.stops.at(-1));
    edge.stops.push(bottom);
  }
  const all = new Set([...nodes, ...edges.flatMap(edge => edge.stops)]), mean = values => values.reduce((a, b) => a + b, 0) / (values.length || 1);
  for (const each of all) (levels[each.level] ??= []).push(each);
  // Each goes under what leads to it, as far as its neighbours leave room.
  for (const level of levels) {
    const wanted = each => mean(each.above.map(other => other.x));
    let right = -Infinity;
    for (const each of level.sort((a, b) => wanted(a) - wanted(b))) {
      each.x = Math.max(wanted(each), right + GAP + each.width / 2);
      right = each.x + each.width / 2;
    }
    const drift = mean(level.map(each => each.x - wanted(each)));
    for (const each of level) Object.assign(each, { x: each.x - drift, y: each.level * LEVEL_HEIGHT });
  }
  const left = Math.min(...[...all].map(each => each.x - each.width / 2)) - GAP, right = Math.max(...[...all].map(each => each.x + each.width / 2)) + GAP;
  return { nodes, edges, left, width: right - left, height: (levels.length - 1) * LEVEL_HEIGHT + 2 * NODE_HEIGHT };
}

function drawNetwork(network) {
  const { nodes, edges, left, width, height } = layOut(network), half = NODE_HEIGHT / 2;
  const paths = edges.map(({ stops, isBack }) => {
    // At a node, each edge leans toward its next stop, so that arrows do not all meet.
    const lean = (node, stop) => node.x + Math.min(Math.max((stop.x - node.x) / 5, half - node.width / 2), node.width / 2 - half);
    const points = [[lean(stops[0], stops[1]), stops[0].y + half], ...stops.slice(1, -1).map(each => [each.x, each.y]), [lean(stops.at(-1), stops.at(-2)), stops.at(-1).y - half]];
    if (isBack) points.reverse();
    const curves = points.slice(1).map(([x, y], index) => `C${points[index][0]} ${(points[index][1] + y) / 2} ${x} ${(points[index][1] + y) / 2} ${x} ${y}`);
    return h("svg:path.edge", { d: `M${points[0].join(" ")}${curves.join("")}`, "marker-end": "url(#arrow)" });
  });
  const labels = edges.map(({ lines, events, stops: [, { x, y }] }) =>
    lines.map((name, line) => h("svg:text.events", { x, y: y + (line - (lines.length - 1) / 2) * 14 }, name, h("svg:title", events.join(", ")))));
  const boxes = nodes.map(node => h(`svg:g.node.is-${node.kind}`, h("svg:title", node.kind),
    h("svg:rect", { x: node.x - node.width / 2, y: node.y - half, width: node.width, height: NODE_HEIGHT, rx: node.kind === "agent" ? 5 : half }),
    h("svg:text", { x: node.x, y: node.y }, node.name)));
  return h("svg:svg", { width, height, viewBox: `${left} ${-NODE_HEIGHT} ${width} ${height}`, role: "img", "aria-label": "The network's agents and channels" },
    h("svg:marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" }, h("svg:path", { d: "M0 0L8 4L0 8z" })),
    paths, boxes, labels);
}

function networkView(main) {
  document.title = "Network";
  fill(main, networks.map(network => [
    h("div.title", h("h1", network.name ?? "Network"), h("span.dim", "Agents are boxes, channels are round, and proxies are dashed.")),
    h("div.card.network", drawNetwork(network))]));
}
