const SHOWN = 200;
const search = document.querySelector("input");
const runs = JSON.parse(document.getElementById("data").textContent);

function add(parent, tag, text = "", attributes = {}) {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const child = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  child.textContent = text;
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  return parent.appendChild(child);
}

function chart(parent, title, points, before) {
  if (!points.length) return;
  const values = [...points, ...before].map(point => point[1]), low = Math.min(...values), high = Math.max(...values);
  const isLog = low > 0 && high > 30 * low, warp = isLog ? Math.log : value => value;
  const last = Math.max(1, ...[...points, ...before].map(point => point[0]));
  const x = update => 55 + 190 * update / last;
  const y = value => high === low ? 65 : 110 - 90 * (warp(value) - warp(low)) / (warp(high) - warp(low));
  const path = some => some.map(([update, value]) => `${x(update)},${y(value)}`).join(" ");
  const svg = add(parent, "svg", "", {viewBox: "0 0 255 135", role: "img", "aria-label": title});
  add(svg, "text", title + (isLog ? " (log scale)" : ""), {x: 55, y: 11});
  add(svg, "path", "", {d: "M55 18V114H247", fill: "none", stroke: "#999"});
  add(svg, "text", `update ${last}`, {x: 247, y: 128, "text-anchor": "end"});
  for (const value of new Set([low, high])) {
    add(svg, "text", Math.abs(value) < 1e6 ? value : value.toExponential(1), {x: 51, y: y(value) + 3, "text-anchor": "end"});
  }
  add(svg, "polyline", "", {points: path(before), fill: "none", stroke: "#999", "stroke-dasharray": "3 2"});
  add(svg, "polyline", "", {points: path(points), fill: "none", stroke: "#0072b2"});
  for (const [u, v] of points) add(svg, "circle", "", {cx: x(u), cy: y(v), r: 1.5, fill: "#0072b2"});
}

function fill(details, run) {
  const facts = add(details, "dl");
  for (const [name, text] of Object.entries(run.facts)) add(facts, "dt", name), add(facts, "dd", text);
  const parent = runs.find(other => other.key === run.parent);
  for (const [title, points] of Object.entries(run.curves)) chart(details, title, points, parent?.curves[title] ?? []);
}

function list() {
  const words = search.value.toLowerCase().split(/\s+/);
  const matches = (run, word) => word.split(",").some(part => [...run.row, run.key].join(" ").toLowerCase().includes(part));
  const found = runs.filter(run => words.every(word => matches(run, word)));
  const parent = document.getElementById("runs");
  parent.replaceChildren();
  document.querySelector("output").textContent = `${found.length} runs` + (found.length > SHOWN ? `; the first ${SHOWN} are listed` : "");
  for (const run of found.slice(0, SHOWN)) {
    const details = add(parent, "details"), summary = add(details, "summary");
    for (const text of run.row) add(summary, "span", text);
    summary.lastChild.className = run.row.at(-1);
    details.addEventListener("toggle", () => fill(details, run), {once: true});
  }
  parent.firstChild?.setAttribute("open", "");
}

function follow() {
  const keys = new URLSearchParams(location.hash.slice(1)).get("runs");
  if (keys) search.value = keys;
  list();
  if (keys) search.scrollIntoView();
}

search.addEventListener("input", list);
addEventListener("hashchange", follow);
follow();
