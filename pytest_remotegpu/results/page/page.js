"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main");
const PAGE = 25;
const OUTCOME = /^(passed|failed|error|skipped|xfailed|xpassed|not run|known|absent)$/;
const FIGURE = /^(\$?-?\d[\d.,hmsxe+ /-]*([MG]B)?)?$/;

// Strings become text nodes, never markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function select(name, choices) {
  const element = make("select", "", ...choices.map((choice) => make("option", "", choice)));
  element.setAttribute("aria-label", name);
  return element;
}

// A section that shows one page of the rows that match its search box and its `selects`.
function pagedSection(title, rows, draw, selects = [], choose = (all) => all) {
  const search = make("input");
  Object.assign(search, { type: "search", placeholder: "Search", ariaLabel: `Search ${title}` });
  const [position, body] = [make("span", "dim"), make("div")];
  const [back, forward] = [make("button", "", "Previous"), make("button", "", "Next")];
  let matching = [];
  let start = 0;
  const show = (from) => {
    start = from;
    const end = Math.min(start + PAGE, matching.length);
    position.textContent = end ? `${start + 1}–${end} of ${matching.length}` : "none";
    back.disabled = !start;
    forward.disabled = end === matching.length;
    body.replaceChildren(...draw(matching.slice(start, end)));
  };
  const filter = () => {
    const word = search.value.trim().toLowerCase();
    const has = (cell) => typeof cell === "string" && cell.toLowerCase().includes(word);
    matching = choose(word ? rows.filter((row) => row.some(has)) : rows);
    show(0);
  };
  back.onclick = () => show(start - PAGE);
  forward.onclick = () => show(start + PAGE);
  for (const control of [search, ...selects]) control.oninput = filter;
  filter();
  const controls = make("div", "controls", search, ...selects, position, back, forward);
  const needsControls = rows.length > PAGE || selects.length;
  main.append(make("section", "", make("h2", "", title), needsControls ? controls : "", body));
}

function drawTable(headings, rows) {
  const isFigure = (row, column) => row[column].length < 40 && FIGURE.test(row[column]);
  const kinds = headings.map((heading, column) => {
    if (column === 0) return heading === "test" ? "name" : "short";
    return rows.every((row) => isFigure(row, column)) ? "figure" : "";
  });
  const cell = (text, column) =>
    make("td", kinds[column] || (OUTCOME.test(text) ? `short ${text}` : ""), text);
  const heading = (text, column) => make("th", kinds[column] === "figure" ? "figure" : "", text);
  const lines = rows.map((row) => make("tr", "", ...row.map(cell)));
  return [make("table", "", make("tr", "", ...headings.map(heading)), ...lines)];
}

function drawFailure([name, outcome, where, message, details]) {
  const head = [make("span", outcome, outcome), make("span", "name", name), make("span", "dim", where)];
  const summary = make("summary", "", ...head, make("div", "dim", message));
  return make("details", "", summary, make("pre", "", details || message || "No text was kept."));
}

function addTests(tests) {
  const outcome = select("Outcome", ["all outcomes", ...new Set(tests.map((test) => test[1]))]);
  const order = select("Order", ["slowest first", "most memory first", "as they finished"]);
  const choose = (rows) => {
    const chosen = rows.filter((row) => !outcome.selectedIndex || row[1] === outcome.value);
    const column = [2, 3][order.selectedIndex];
    return column ? chosen.sort((a, b) => b[column] - a[column]) : chosen;
  };
  const cells = ([name, word, seconds, memory, machine, gpu]) =>
    [name, word, `${seconds.toFixed(2)}s`, memory ? `${Math.round(memory)} MB` : "", machine, gpu];
  const headings = ["test", "outcome", "time", "peak memory", "machine", "GPU"];
  const draw = (rows) => drawTable(headings, rows.map(cells));
  pagedSection(`All tests (${tests.length})`, tests, draw, [outcome, order], choose);
}

if (data.failures.length) {
  pagedSection(`Failures (${data.failures.length})`, data.failures, (rows) => rows.map(drawFailure));
}
for (const { title, headings, rows } of data.tables) {
  if (rows.length) pagedSection(title, rows, (page) => drawTable(headings, page));
  else main.append(make("p", "note", title));
}
if (data.tests.length) addTests(data.tests);
