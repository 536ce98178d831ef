// A network, drawn from the top down in the order in which events can reach its parts.

const NODE_HEIGHT = 34, LEVEL_HEIGHT = 120, NODE_GAP = 50, LETTER = 7.5;

function layOut({ nodes, edges }) {
  const levels = [], placed = new Map();
  for (const root of nodes) {
    const queue = [[root, 0]];
    for (const [node, level] of queue) {
      if (placed.has(node.id)) continue;
      const labels = edges.filter(edge => edge.to === node.id || edge.from === node.id).flatMap(edge => edge.events);
      const width = node.name.length * LETTER + 36, room = Math.max(width, ...labels.map(each => each.length * LETTER)) + NODE_GAP;
      placed.set(node.id, { ...node, level, width, room });
      for (const edge of edges) if (edge.from === node.id) queue.push([nodes.find(each => each.id === edge.to), level + 1]);
    }
  }
  for (const node of placed.values()) (levels[node.level] ??= []).push(node);
  const widthOf = level => level.reduce((sum, node) => sum + node.room, 0), width = Math.max(...levels.map(widthOf)) + 200;
  for (const level of levels) {
    let x = (width - widthOf(level)) / 2;
    for (const node of level) {
      Object.assign(node, { x: x + node.room / 2, y: 30 + node.level * LEVEL_HEIGHT });
      x += node.room;
    }
  }
  return { placed, width, height: levels.length * LEVEL_HEIGHT - 50 };
}

function drawNetwork(network) {
  const { placed, width, height } = layOut(network), half = NODE_HEIGHT / 2, labels = [];
  const paths = network.edges.map(edge => {
    const from = placed.get(edge.from), to = placed.get(edge.to), middle = (from.y + to.y) / 2;
    // An edge that goes back up leaves and arrives at the side, clear of those that go down.
    const side = from.x < to.x ? -1 : 1, [x1, x2] = [from, to].map(node => node.x + side * node.width / 2), bend = side * Math.max(side * x1, side * x2) + side * 80;
    const isDown = to.level > from.level, x = isDown ? (from.x + to.x) / 2 : (x1 + x2 + 6 * bend) / 8;
    const shown = edge.events.length > 4 ? [...edge.events.slice(0, 3), `and ${edge.events.length - 3} more`] : edge.events;
    labels.push(shown.map((name, line) => h("svg:text.events", { x, y: middle + (line - (shown.length - 1) / 2) * 14 }, name, h("svg:title", edge.events.join(", ")))));
    const d = isDown ? `M${from.x} ${from.y + half}C${from.x} ${middle} ${to.x} ${middle} ${to.x} ${to.y - half}` : `M${x1} ${from.y}C${bend} ${from.y} ${bend} ${to.y} ${x2} ${to.y}`;
    return h("svg:path.edge", { d, "marker-end": "url(#arrow)" });
  });
  const boxes = [...placed.values()].map(node => h(`svg:g.node.is-${node.kind}`, h("svg:title", node.kind),
    h("svg:rect", { x: node.x - node.width / 2, y: node.y - half, width: node.width, height: NODE_HEIGHT, rx: node.kind === "agent" ? 5 : half }),
    h("svg:text", { x: node.x, y: node.y }, node.name)));
  return h("svg:svg", { width, height, viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The network's agents and channels" },
    h("svg:marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" }, h("svg:path", { d: "M0 0L8 4L0 8z" })),
    paths, boxes, labels);
}

function networkView(main) {
  document.title = "Network";
  fill(main, networks.map(network => [
    h("div.title", h("h1", network.name ?? "Network"), h("span.dim", "Agents are boxes, channels are round, and proxies are dashed.")),
    h("div.card.network", drawNetwork(network))]));
}
