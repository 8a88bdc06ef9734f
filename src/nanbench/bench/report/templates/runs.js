// The list of runs, and the dialog that shows a cell or a run. The address says which, so the browser's Back works.
const {runs, cells, fp16Limit} = JSON.parse(document.getElementById("data").textContent);
const search = document.querySelector("input");
const dialog = document.querySelector("dialog");
const listAll = document.getElementById("all-runs");
const OWN_COLOUR = "#d55e00";
const OTHER_COLOUR = "#0072b2";
const FIRST_RUNS = 25;
const SHORTEST_KEY = 6;
let cameFromPage = false;

function matches(run, term) {
  const seed = term.match(/^seed\s*(\d+)$/);
  if (seed) return run.seed === Number(seed[1]);
  if (term.length >= SHORTEST_KEY && run.key.startsWith(term)) return true;
  return [run.system, run.recipe, run.workload, run.arm, run.ending].join(" ").toLowerCase().includes(term);
}

function listRuns(most) {
  const terms = search.value.toLowerCase().match(/seed\s*\d+|[^\s,]+/g) ?? [];
  const found = Object.entries(runs).filter(([, run]) => terms.every(term => term === "seed" || matches(run, term)));
  document.querySelector("output").textContent = found.length === 1 ? "1 run" : `${found.length} runs`;
  const list = document.getElementById("runs");
  list.replaceChildren();
  for (const [name, run] of found.slice(0, most)) {
    const link = add(add(list, "li"), "a", "", {href: `#run=${name}`});
    for (const text of [run.system, run.workload, run.arm, `seed ${run.seed}`]) add(link, "span", text);
    add(link, "span", run.ending, {class: run.outcome});
  }
  listAll.hidden = found.length <= most;
}

function drawCurves(parent, groups) {
  const charts = add(parent, "div", "", {class: "charts"});
  const drawn = groups.flatMap(group => group.runs.map(run => ({run, colour: group.colour})));
  const lastUpdate = Math.max(...drawn.map(({run}) => run.nanAt ?? 1));
  for (const title of new Set(drawn.flatMap(({run}) => Object.keys(run.curves)))) {
    const lines = drawn.map(({run, colour}) => ({points: run.curves[title] ?? [], colour, nanAt: run.nanAt}));
    const limit = /(score|activation)$/.test(title) ? {value: fp16Limit, label: "fp16's limit"} : null;
    addChart(charts, {title, lines, limit, lastUpdate});
  }
}

function describe(parent, colour, text) {
  const line = add(parent, "p");
  add(line, "span", "", {class: "swatch", style: `background: ${colour}`});
  line.append(text);
}

function showCell(parent, cell) {
  const own = cell.runs.map(name => runs[name]);
  const others = cell.others.map(name => runs[name]);
  const where = cell.origins ? ` The NaN first appears in ${cell.origins}.` : "";
  describe(parent, OWN_COLOUR, `${cell.arm}: ${cell.ending}.${where}`);
  if (others.length) describe(parent, OTHER_COLOUR, `${cell.otherArm}: ${cell.otherEnding}.`);
  drawCurves(parent, [{runs: others, colour: OTHER_COLOUR}, {runs: own, colour: OWN_COLOUR}]);
  for (const run of own) {
    const details = add(parent, "details");
    const summary = add(details, "summary", `seed ${run.seed} `);
    add(summary, "span", run.ending, {class: run.outcome});
    addFacts(details, Object.entries(run.facts));
  }
  return cell.title;
}

function showRun(parent, run) {
  describe(parent, OWN_COLOUR, `${run.arm}, seed ${run.seed}: ${run.ending}.`);
  drawCurves(parent, [{runs: [run], colour: OWN_COLOUR}]);
  addFacts(parent, Object.entries(run.facts));
  return `${run.system}, ${run.workload}`;
}

function followAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const cell = cells[asked.get("cell")];
  const run = runs[asked.get("run")];
  if (!cell && !run) return dialog.close();
  const parent = document.getElementById("shown");
  const heading = document.getElementById("shown-title");
  parent.replaceChildren();
  if (!dialog.open) dialog.showModal();
  heading.textContent = cell ? showCell(parent, cell) : showRun(parent, run);
  heading.focus();
}

function leaveDialog(event) {
  event.preventDefault();
  if (cameFromPage) return history.back();
  history.replaceState(null, "", location.pathname + location.search);
  dialog.close();
}

search.addEventListener("input", () => listRuns(FIRST_RUNS));
listAll.addEventListener("click", () => {
  listRuns(Infinity);
  document.querySelectorAll("#runs a")[FIRST_RUNS].focus();
});
document.getElementById("back").addEventListener("click", leaveDialog);
dialog.addEventListener("cancel", leaveDialog);
addEventListener("hashchange", () => {
  cameFromPage = true;
  followAddress();
});
listRuns(FIRST_RUNS);
followAddress();
