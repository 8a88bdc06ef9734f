// Line charts over updates, for the watch's page and the benchmark's. Text is only ever set as text.
const FRAME = {left: 58, right: 348, top: 20, bottom: 158, viewBox: "0 0 360 192"};
const MARK_COLOUR = "#b34700";
const LOG_SCALE_FROM = 30;  // the ratio of the highest value to the lowest
const MOST_TICKS = 5;
const FEWEST_POINTS_WITHOUT_DOTS = 8;

function add(parent, tag, text = "", attributes = {}) {
  const isDrawn = tag === "svg" || parent instanceof SVGElement;
  const child = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  child.textContent = text;
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  return parent.appendChild(child);
}

function addFacts(parent, facts) {
  const list = add(parent, "dl");
  for (const [label, text] of facts) {
    add(list, "dt", label);
    add(list, "dd", text);
  }
}

function numberText(value) {
  const size = Math.abs(value);
  if (size >= 1e7 || (size > 0 && size < 1e-3)) return value.toExponential(1).replace(".0e", "e");
  if (size >= 1000) return Math.round(value).toLocaleString("en");
  return String(Number(value.toPrecision(3)));
}

function evenTicks(low, high, smallestStep = 0) {
  const rough = Math.max((high - low) / (MOST_TICKS - 1), smallestStep);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map(factor => factor * unit).find(each => each >= rough);
  const first = Math.ceil(low / step);
  return Array.from({length: Math.floor(high / step) - first + 1}, (_, place) => (first + place) * step);
}

// They are counted down from the highest, so that a loss scale's own value is always among them.
function powerTicks(low, high, base) {
  const exponent = value => Math.log2(value) / Math.log2(base);
  const highest = Math.floor(exponent(high) + 1e-6);
  const lowest = Math.ceil(exponent(low) - 1e-6);
  const stride = Math.ceil((highest - lowest + 1) / MOST_TICKS);
  const ticks = [];
  for (let power = highest; power >= lowest; power -= stride) ticks.push(base ** power);
  return ticks;
}

function verticalAxis(values) {
  const low = values.reduce((one, other) => Math.min(one, other));
  const high = values.reduce((one, other) => Math.max(one, other));
  if (low === high) return {place: () => (FRAME.top + FRAME.bottom) / 2, ticks: [low], isLog: false};
  const arePowersOfTwo = values.every(value => Math.abs(Math.log2(value) - Math.round(Math.log2(value))) < 1e-3);
  const isLog = arePowersOfTwo || (low > 0 && high > LOG_SCALE_FROM * low);
  const warp = isLog ? Math.log : value => value;
  const share = value => (warp(value) - warp(low)) / (warp(high) - warp(low));
  const ticks = isLog ? powerTicks(low, high, arePowersOfTwo ? 2 : 10) : evenTicks(low, high);
  return {place: value => FRAME.bottom - (FRAME.bottom - FRAME.top) * share(value), ticks, isLog};
}

function drawAxes(svg, x, axis, lastUpdate) {
  for (const value of axis.ticks) {
    const y = axis.place(value);
    add(svg, "path", "", {d: `M${FRAME.left} ${y}H${FRAME.right}`, stroke: "#e6e6e6"});
    add(svg, "text", numberText(value), {x: FRAME.left - 5, y: y + 4, "text-anchor": "end"});
  }
  for (const update of evenTicks(0, lastUpdate, 1)) {
    const anchor = x(update) > FRAME.right - 15 ? "end" : "middle";
    add(svg, "text", numberText(update), {x: x(update), y: FRAME.bottom + 16, "text-anchor": anchor});
  }
  add(svg, "text", "update", {x: (FRAME.left + FRAME.right) / 2, y: FRAME.bottom + 30, "text-anchor": "middle", fill: "#555"});
}

function drawLine(svg, x, y, {points, colour, nanAt}) {
  const path = points.map(([update, value]) => `${x(update)},${y(value)}`).join(" ");
  add(svg, "polyline", "", {points: path, fill: "none", stroke: colour, "stroke-width": 1.3});
  if (points.length < FEWEST_POINTS_WITHOUT_DOTS) {
    for (const [update, value] of points) add(svg, "circle", "", {cx: x(update), cy: y(value), r: 2, fill: colour});
  }
  if (nanAt == null) return;
  const height = points.length ? y(points.at(-1)[1]) : FRAME.top;
  add(svg, "path", "", {d: `M${x(nanAt) - 5} ${height - 5}l10 10m0 -10l-10 10`, stroke: colour, "stroke-width": 2.5, class: "cross"});
}

// A mark whose label would cover the one before it keeps only its line.
function drawMarks(svg, x, marks) {
  let freeFrom = 0;
  for (const {update, label} of [...marks].sort((one, other) => one.update - other.update)) {
    add(svg, "path", "", {d: `M${x(update)} ${FRAME.top - 4}V${FRAME.bottom}`, stroke: MARK_COLOUR, "stroke-dasharray": "4 3"});
    const width = 6.5 * label.length;
    const start = Math.max(0, Math.min(x(update) - width / 2, FRAME.right - width));
    if (start < freeFrom) continue;
    add(svg, "text", label, {x: start, y: 11, fill: MARK_COLOUR, class: "mark"});
    freeFrom = start + width;
  }
}

function nanMarks(lines) {
  const updates = lines.map(line => line.nanAt).filter(update => update != null);
  if (!updates.length) return [];
  const first = Math.min(...updates);
  return [{update: first, label: `${updates.length > 1 ? "first " : ""}NaN at update ${numberText(first)}`}];
}

// Each line has `points` and a `colour`, and may have a `name` and the update `nanAt`. `limit` is a level to draw.
function addChart(parent, {title, lines, marks = nanMarks(lines), limit = null, lastUpdate = 1}) {
  const points = lines.flatMap(line => line.points);
  if (!points.length) return;
  const last = points.reduce((most, [update]) => Math.max(most, update), lastUpdate);
  const x = update => FRAME.left + (FRAME.right - FRAME.left) * update / last;
  const axis = verticalAxis(points.map(([, value]) => value).concat(limit ? [limit.value] : []));
  const figure = add(parent, "figure");
  add(figure, "figcaption", axis.isLog ? `${title} (log scale)` : title);
  const svg = add(figure, "svg", "", {viewBox: FRAME.viewBox, role: "img", "aria-label": title});
  drawAxes(svg, x, axis, last);
  if (limit) {
    const y = axis.place(limit.value);
    add(svg, "path", "", {d: `M${FRAME.left} ${y}H${FRAME.right}`, stroke: "#1c1c1c", "stroke-dasharray": "2 3"});
    add(svg, "text", limit.label, {x: FRAME.left + 8, y: y + 12});
  }
  for (const line of lines) drawLine(svg, x, axis.place, line);
  drawMarks(svg, x, marks);
  const legend = add(figure, "div", "", {class: "legend"});
  for (const {name, colour} of lines.filter(line => line.name)) {
    const item = add(legend, "span");
    add(item, "span", "", {class: "swatch", style: `background: ${colour}`});
    item.append(name);
  }
}
