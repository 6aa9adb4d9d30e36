// Every GPU as a cell, with a canvas for each rack: ten thousand elements would be slow.
"use strict";

const HEALTH_COLOURS = ["#cfe0ee", "#5aa5dc", "#f0a818", "#6b0f45"];
const RAMP = ["#eef4fa", "#c3dbee", "#8fbde0", "#5599cd", "#2a70b0", "#0f4a86", "#08264a"];
const LAYERS = {
  health: { title: "Health" },
  utilization: { title: "Utilisation", unit: "%", low: 0, high: 100 },
  memory: { title: "Memory", unit: "%", low: 0, high: 100 },
  temperature: { title: "Temperature", unit: "°C", low: 25, high: 95 },
};
const NODES_PER_BLOCK = 32;
const shownLayer = () => (Object.hasOwn(LAYERS, place().query.layer) ? place().query.layer : "health");

function heatMap(racks) {
  const nodes = racks.reduce((sum, rack) => sum + rack.nodes.length, 0);
  const cell = nodes <= 48 ? 26 : nodes <= 256 ? 14 : 9;
  const layer = shownLayer();
  const pointed = Object.assign(note("Point at a GPU, or tap it."), { id: "pointed", update() {} });
  const button = ([name, { title }]) => Object.assign(h("button", title), { ariaPressed: String(name === layer), onclick: () => change({ layer: name }, true) });
  const blocks = racks.flatMap((rack) => chunks(rack.nodes).map((part) => block(rack.name, part, cell, layer)));
  return h("div", h("div.layers", h("div.switch", Object.entries(LAYERS).map(button)), legend(layer)), pointed, h("div.racks", blocks));
}

function chunks(nodes) {
  const count = Math.ceil(nodes.length / NODES_PER_BLOCK);
  return Array.from({ length: count }, (_, part) => nodes.slice(part * NODES_PER_BLOCK, (part + 1) * NODES_PER_BLOCK));
}

function legend(layer) {
  const { unit, low, high } = LAYERS[layer];
  const swatch = (colour) => {
    const element = h("i.swatch");
    element.style.background = colour;
    return element;
  };
  const scale = unit ? [h("span", number(low, unit), " ", RAMP.map(swatch), " ", number(high, unit))] : HEALTH.map((name) => badge(name));
  return h("div.legend", scale, badge("stale"));
}

function block(rack, nodes, cell, layer) {
  const width = Math.max(...nodes.map((node) => node.indices.length)) * cell;
  const canvas = Object.assign(h("canvas"), { width: width * devicePixelRatio, height: nodes.length * cell * devicePixelRatio });
  canvas.style.width = `${width}px`;
  canvas.setAttribute("aria-label", `GPUs of ${nodes[0].name} to ${nodes.at(-1).name}`);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { textAlign: "center", textBaseline: "middle" });
  nodes.forEach((node, row) => node.indices.forEach((_, column) => paint(pen, node, column, layer, column * cell, row * cell, cell)));
  canvas.update = (fresh) => {
    pen.reset();
    pen.drawImage(fresh, 0, 0);
  };

  const under = (event) => {
    const node = nodes[Math.floor(event.offsetY / cell)];
    const column = Math.floor(event.offsetX / cell);
    return node && column < node.indices.length ? { node, column } : null;
  };
  canvas.onmousemove = (event) => under(event) && (document.getElementById("pointed").textContent = describe(under(event)));
  canvas.onclick = (event) => {
    const { node, column } = under(event) ?? {};
    if (node) location.hash = addressOf("gpu", { node: node.name, gpu: node.indices[column] });
  };
  const names = cell > 20 && h("div.names", nodes.map((node) => nodeLink(node.name)));
  const title = h("h3", rack ? `Rack ${rack}` : names ? "" : nodes[0].name);
  return h(names ? "div.rack.named" : "div.rack", title, h("div.rows", names, canvas));
}

function paint(pen, node, column, layer, x, y, cell) {
  const { unit, low, high } = LAYERS[layer];
  const value = node[layer][column];
  let [colour, isDark, text] = ["#fff", false, "–"];
  if ((node.is_stale || isBlind) && (unit || !value)) [colour, text] = ["#d9d9d9", MARKS.stale];
  else if (!unit) [colour, isDark, text] = [HEALTH_COLOURS[value], value === 3, value ? MARKS[HEALTH[value]] : ""];
  else if (value !== null) {
    const step = Math.min(Math.max(Math.floor(((value - low) / (high - low)) * RAMP.length), 0), RAMP.length - 1);
    [colour, isDark, text] = [RAMP[step], step > 3, cell > 20 ? value : ""];
  }
  pen.fillStyle = colour;
  pen.fillRect(x, y, cell - 1, cell - 1);
  if (text !== "") {
    pen.fillStyle = isDark ? "#fff" : "#1c2430";
    pen.font = `600 ${cell > 20 ? 11 : cell - 1}px system-ui, sans-serif`;
    pen.fillText(text, x + (cell - 1) / 2, y + cell / 2);
  }
}

function describe({ node, column }) {
  const readings = Object.entries(LAYERS).slice(1).map(([name, { title, unit }]) => `${title.toLowerCase()} ${number(node[name][column], unit)}`);
  const state = [HEALTH[node.health[column]], ...(node.is_stale || isBlind ? ["stale"] : []), ...readings];
  return `GPU ${node.indices[column]} on ${node.name}: ${state.join(", ")}`;
}
