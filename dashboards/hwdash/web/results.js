// A device's findings and its tables of results: the same ones that `hwbench show` prints.

import { results, unique } from "hwdash/data.js";
import { el, folded, panel, quiet } from "hwdash/dom.js";
import { figure, openResults } from "hwdash/figures.js";
import { table } from "hwdash/table.js";

export function findingsList(findings) {
  const item = ({ text, warning, results: ids }) =>
    el(
      "li",
      { class: warning ? "warning" : null },
      figure(`${warning ? "Warning: " : ""}${text}`, ids),
    );
  return el("ul", { class: "findings" }, findings.map(item));
}

export function findingsPanel(findings, title = "Findings") {
  return findings.length > 0 && panel(title, null, findingsList(findings));
}

export function hasTables(view) {
  return (device) => device.tables.some((own) => own.view === view);
}

export function resultsIn(device, view) {
  const rows = device.tables.filter((own) => own.view === view).flatMap((own) => own.rows);
  return rows.map((row) => results.get(row.results[0]));
}

/** @param {(result: any) => boolean} keeps Is asked about each row's result. */
export function resultTables(device, view, keeps = () => true) {
  return device.tables
    .filter((own) => own.view === view)
    .map((own) => {
      const rows = own.rows.filter((row) => keeps(results.get(row.results[0])));
      const cells = rows.map((row) =>
        row.cells.map((_, index) => resultCell(row, index, own.columns)),
      );
      const options = { toCsv: storedValues, firstRows: 15 };
      return panel(own.title, null, [
        rows.length > 0 && table(own.title, own.columns, cells, options),
        rows.length === 0 && own.rows.length > 0 && quiet("The filters leave none of its cases."),
        own.notes.map((note) => quiet(note)),
        rows.length > 0 &&
          folded("What the columns mean", () =>
            pairs(own.columns.map((c) => [c.header, c.meaning])),
          ),
      ]);
    });
}

// The row's first cell takes the focus and the badges, and a click on any other opens it too.
function resultCell(row, index, columns) {
  const text = row.cells[index];
  const cell = { text, value: row.keys[index], ids: row.results };
  if (index === row.cells.findIndex(Boolean)) return { ...cell, results: row.results };
  const onclick = columns[index].numeric ? () => openResults(row.results) : null;
  return {
    ...cell,
    draw: () => el("span", { onclick, style: onclick && "cursor: pointer" }, text),
  };
}

// Unrounded, and under the names that `hwbench export` gives them.
function storedValues(_, rows) {
  const cases = rows
    .flatMap(([{ ids }]) => ids.map((id) => results.get(id)))
    .map(({ run, device, benchmark, status, reason, provenance, doubt, ...result }) => {
      const leading = Object.entries({
        run_id: run,
        device,
        benchmark,
        status,
        reason,
        provenance,
        doubt,
      });
      const metrics = result.metrics.map(([name, value]) => [name, value]);
      const all = [
        ...leading,
        ...Object.entries(result.axes),
        ...metrics,
        ...Object.entries(result.details),
      ];
      // Of two values with one name, the earlier counts.
      return new Map([...all, ...[...all].reverse()]);
    });
  const names = unique(cases.flatMap((own) => [...own.keys()]));
  return [names, ...cases.map((own) => names.map((name) => own.get(name)))];
}

export function pairs(entries) {
  const pair = ([name, value]) => [el("dt", {}, name), el("dd", {}, String(value ?? "none"))];
  return el("dl", {}, entries.map(pair));
}
