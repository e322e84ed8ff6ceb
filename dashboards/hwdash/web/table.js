// A table that sorts by any column, and downloads as CSV.

import { downloadCsv } from "hwdash/csv.js";
import { el, fill } from "hwdash/dom.js";
import { figure, marksText } from "hwdash/figures.js";
import { betterText } from "hwdash/format.js";

/**
 * @typedef {object} Column
 * @property {string} header
 * @property {any} [node] Is shown in place of the header.
 * @property {string | false} [unit]
 * @property {string} [better]
 * @property {string} [meaning]
 * @property {boolean} [numeric]
 * @property {boolean} [wrap]
 */

const FIRST_ROWS = 40;

/**
 * @param {string} title
 * @param {Column[]} columns
 * @param {any[][]} givenRows A cell is text, or has `text` and may have `value` (to sort by and to
 *   save), `results` and `draw`.
 */
export function table(title, columns, givenRows, { toCsv = csvRows, firstRows = FIRST_ROWS } = {}) {
  const rows = givenRows.map((row) =>
    row.map((c) => (c instanceof Object ? c : { text: c ?? "" })),
  );
  let [ordered, limit] = [rows, firstRows];
  const body = el("tbody");
  const showAll = el("button", { class: "button" }, `Show all ${rows.length} rows`);

  function show() {
    const line = (row) =>
      el(
        "tr",
        {},
        row.map((cell, index) => tableCell(cell, columns[index])),
      );
    fill(body, ordered.slice(0, limit).map(line));
    showAll.hidden = rows.length <= limit;
  }

  function sortBy(index) {
    const descending = heads[index].ariaSort === "ascending";
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[index].setAttribute("aria-sort", descending ? "descending" : "ascending");
    ordered = sortedRows(rows, index, columns[index].numeric, descending ? -1 : 1);
    show();
  }

  const heads = columns.map((column, index) => tableHead(column, () => sortBy(index)));
  const save = el(
    "button",
    { class: "button", "aria-label": `Download CSV: ${title}` },
    "Download CSV",
  );
  save.onclick = () => downloadCsv(title, toCsv(columns, ordered));
  showAll.onclick = () => {
    limit = Infinity;
    show();
    save.focus({ preventScroll: true });
  };
  show();
  const grid = el("table", {}, el("thead", {}, el("tr", {}, heads)), body);
  return el("div", { class: "stack" }, [
    el("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": title }, grid),
    el("div", { class: "actions" }, showAll, save),
  ]);
}

export function columnHint({ unit, better }) {
  return [unit, betterText(better)].filter(Boolean).join(", ");
}

function columnClass({ numeric, wrap }) {
  return [numeric && "number", wrap && "wrap"].filter(Boolean).join(" ") || null;
}

function tableHead(column, onclick) {
  return el("th", { scope: "col", class: columnClass(column), title: column.meaning }, [
    el("button", { onclick }, column.node ?? column.header),
    columnHint(column) && el("small", {}, columnHint(column)),
  ]);
}

function tableCell(cell, column) {
  const kind = columnClass({ numeric: column.numeric, wrap: column.wrap && !column.numeric });
  return el("td", { class: kind }, cell.draw ? cell.draw() : figure(cell.text, cell.results));
}

// What is missing comes last, in both directions.
function sortedRows(rows, index, numeric, direction) {
  const collator = new Intl.Collator("en", { numeric: true });
  const isKnown = (row) => !numeric || Number.isFinite(row[index].value);
  const compare = numeric
    ? (a, b) => a.value - b.value
    : (a, b) => collator.compare(a.text, b.text);
  const known = rows.filter(isKnown).sort((a, b) => direction * compare(a[index], b[index]));
  return [...known, ...rows.filter((row) => !isKnown(row))];
}

// The last column says what the badges say on the page.
export function csvRows(columns, rows) {
  const header = (c) => (columnHint(c) ? `${c.header} (${columnHint(c)})` : c.header);
  const marks = (row) =>
    row
      .map((cell, index) => [columns[index].header, marksText(cell.results)])
      .filter(([, text]) => text)
      .map((pair) => pair.join(": "))
      .join("; ");
  const lines = rows.map((row) => [...row.map((cell) => cell.value ?? cell.text), marks(row)]);
  return [[...columns.map(header), "marks"], ...lines];
}
