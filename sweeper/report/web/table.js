// The table of pairs. It filters and sorts all rows, and draws one page of them.

const PAGE = 100;
const runs = JSON.parse(document.getElementById("pair-data").textContent);
const form = document.getElementById("filters");
const table = document.getElementById("rows");
const plain = (text) => text.toLowerCase().replaceAll("␣", " ").replaceAll("\\n", "\n");

const rows = runs.flatMap((run, place) =>
  run.rows.map((row) => {
    const keys = {
      run: place,
      row: row.row,
      status: Object.keys(STATUSES).indexOf(row.status),
      k: row.k ?? Infinity,
      prompt: plain(row.prompt ?? (row.k ? listed(row.prompt_ids) : "")),
      state: plain(row.x0 || listed(row.x0_ids)),
      target: plain(row.targets.map(([text, ids]) => text || listed(ids)).join("\0")),
      own: plain(Object.values(row.own ?? {}).join("\0")),
    };
    return { ...row, run, keys };
  }),
);
let view = { sort: "run", descending: false, page: 0 };

function matching() {
  const { run, status, k, least, target, search } = Object.fromEntries(new FormData(form));
  const [inTarget, anywhere] = [target, search].map(plain);
  const found = rows.filter(
    ({ keys }) =>
      Object.entries({ run, status, k }).every(([name, value]) => !value || keys[name] === Number(value)) &&
      keys.k >= Number(least) &&
      keys.target.includes(inTarget) &&
      [keys.prompt, keys.state, keys.target, keys.own].some((text) => text.includes(anywhere)),
  );
  const way = view.descending ? -1 : 1;
  return found.sort(({ keys: one }, { keys: other }) => {
    const [a, b] = [one[view.sort], other[view.sort]];
    return a === b ? 0 : a < b ? -way : way;
  });
}

function rowOf(row) {
  const button = element("button", "", row.input_ids ? "Copy…" : "More…");
  button.addEventListener("click", () => openPair(row));
  const cells = {
    run: [row.run.title],
    row: [String(row.row)],
    status: statusOf(row),
    k: [String(row.k ?? "")],
    prompt: promptOf(row),
    state: [element("div", "", stateOf(row))],
    target: targetOf(row),
    open: [button],
  };
  return element("tr", "", ...Object.entries(cells).map(([name, parts]) => element("td", name, ...parts)));
}

function draw() {
  const found = matching();
  const start = view.page * PAGE < found.length ? view.page * PAGE : 0;
  const end = Math.min(start + PAGE, found.length);
  const count = (number) => number.toLocaleString("en");
  const range = found.length > PAGE ? `; showing ${count(start + 1)} to ${count(end)}` : "";
  view.page = start / PAGE;
  table.tBodies[0].replaceChildren(...found.slice(start, end).map(rowOf));
  table.parentElement.scrollTop = 0;
  document.getElementById("count").textContent = `${count(found.length)} of ${count(rows.length)} row${rows.length === 1 ? "" : "s"}${range}`;
  document.getElementById("previous").disabled = start === 0;
  document.getElementById("next").disabled = end === found.length;
  for (const button of table.querySelectorAll("[data-sort]")) {
    const way = view.descending ? "descending" : "ascending";
    button.parentElement.setAttribute("aria-sort", button.dataset.sort === view.sort ? way : "none");
  }
}

// The view is kept in the browser's history, so that Back and a reload bring it back.
function change(more) {
  view = { ...view, page: 0, ...more };
  draw();
  try {
    history.replaceState({ view, filters: Object.fromEntries(new FormData(form)) }, "");
  } catch {
    // A sandboxed frame has no history, and the table works without.
  }
}

function restore() {
  for (const [name, value] of Object.entries(history.state?.filters ?? {})) {
    form.elements[name].value = value;
  }
  change(history.state?.view ?? view);
}

function addOptions(name, wordsFor, key = name) {
  const values = [...new Set(rows.map(({ keys }) => keys[key]))].sort((a, b) => a - b);
  form.elements[name].append(...values.map((value) => new Option(wordsFor(value), value)));
}

addOptions("run", (place) => runs[place].title);
addOptions("status", (place) => Object.values(STATUSES)[place]);
for (const name of ["k", "least"]) addOptions(name, (k) => (k === Infinity ? "no witness" : k), "k");
form.addEventListener("input", () => change());
form.addEventListener("submit", (event) => event.preventDefault());
table.tHead.addEventListener("click", ({ target }) => {
  const { sort } = target.dataset;
  if (sort) change({ sort, descending: sort === view.sort && !view.descending });
});
document.getElementById("previous").addEventListener("click", () => change({ page: view.page - 1 }));
document.getElementById("next").addEventListener("click", () => change({ page: view.page + 1 }));
window.addEventListener("popstate", restore);
restore();
