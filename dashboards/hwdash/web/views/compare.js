// Devices against a baseline, by speed, share of the ceiling, energy and price.

import { bar } from "hwdash/bars.js";
import { chart, guideLine } from "hwdash/chart.js";
import { MEASURES, summed, valuesOf } from "hwdash/comparison.js";
import { byPrecision, grouped, largest, page, rowsOf, unique } from "hwdash/data.js";
import { el, notMeasured, panel, required } from "hwdash/dom.js";
import { badgesOf, figure, missing, vendorFigure } from "hwdash/figures.js";
import {
  chipGroup,
  choice,
  filter,
  pickedDevices,
  pickedVendors,
  radios,
  typedInput,
} from "hwdash/filters.js";
import { ceilingName, counted, percent, significant, times } from "hwdash/format.js";
import { deviceLook, deviceName, GREY } from "hwdash/looks.js";
import { setState } from "hwdash/state.js";
import { csvRows, table } from "hwdash/table.js";

const LEADING = ["convergence", "optimizer", "gemm"];

export function compareView() {
  const [picked, vendors] = [pickedDevices(), pickedVendors()];
  const shown = picked.value;
  if (shown.length === 0) return { controls: [picked.node], body: [panel("No device is picked")] };

  const cases = page.cases.filter((row) =>
    shown.some((device) => row.cells[device.position]?.rate),
  );
  const timedOn = (device) => cases.filter((row) => row.cells[device.position]?.rate).length;
  const fullest = shown.reduce((best, device) => (timedOn(device) > timedOn(best) ? device : best));
  const base = choice(
    "baseline",
    "Baseline",
    shown.map((device) => [device.id, device.label]),
    fullest.id,
  );
  const baseline = shown.find((device) => device.id === base.value);
  const measures = [...MEASURES].filter(([key]) => key !== "speedup" || shown.length > 1);
  const key = radios(
    "measure",
    "Measure",
    measures.map(([own, { name }]) => [own, name]),
  );
  const benchmark = filter(
    "benchmark",
    "Benchmark",
    cases.map((row) => row.benchmark),
  );
  const precision = filter(
    "precision",
    "Precision",
    cases.map((row) => row.precision),
  );
  const rows = cases.filter(
    (row) => benchmark.keeps(row.benchmark) && precision.keeps(row.precision),
  );

  const view = { shown, baseline, key: key.value, measure: MEASURES.get(key.value) };
  const ceilings = ceilingsPanel(shown, vendors.value, baseline);
  const ceilingsLead = shown.length === 1 || vendors.value.length > 0;
  return {
    controls: [
      picked.node,
      shown.length > 1 && base.node,
      key.node,
      benchmark.node,
      precision.node,
      vendors.node,
      key.value === "dollar" && prices(shown),
    ],
    body: [
      ceilingsLead && ceilings,
      rows.length > 0
        ? [shown.length > 1 && summaryPanel(rows, view), casesPanel(rows, view)]
        : panel("No timed case to compare", "None has finished, or the filters leave none."),
      !ceilingsLead && ceilings,
    ],
  };
}

function prices(shown) {
  const input = (device) =>
    typedInput(`price-${device.id}`, { type: "number", min: 0, step: "any", placeholder: "$/h" });
  const chips = shown.map((device) =>
    el("label", { class: "chip" }, deviceName(device), input(device)),
  );
  return chipGroup("Your prices, in dollars an hour", chips, "whole");
}

const METHODS = {
  speedup: "Work per second, over the baseline's. A GPU's kernels count in device time.",
  rate: "Work per second. A GPU's kernels count in device time.",
  ceiling: "Each device against its own measured bandwidth, or its peak GEMM.",
  joule: "From the whole card's power. A CPU reports none. A reading is left out if it is unreliable, or if over 5% of it is a call's untimed preparation.",
  dollar: "An hour of this work without a pause, over the hourly price that you enter above.",
};

function deviceColumns({ shown, baseline, key }) {
  return shown.map((device) => ({
    header: device.name,
    node: [deviceName(device), key === "speedup" && device === baseline && " (baseline)"],
    numeric: true,
    wrap: true,
  }));
}

function comparedCells(cells, unit, { shown, measure }, onclick) {
  const most = largest(cells.map((cell) => cell.value));
  return cells.map(({ value, lack, results: ids }, index) => {
    if (!value) return { text: lack, draw: () => figure(missing(lack), ids) };
    const text = measure.write(value, measure.per(unit));
    const draw = () => [
      figure(text, ids, onclick),
      shown.length > 1 && bar({ value, results: ids, ...deviceLook(shown[index]) }, most),
    ];
    return { text, value, results: ids, draw };
  });
}

// The unit is in each figure on the page, and the CSV has bare numbers.
function withUnits(units) {
  return (columns, rows) => {
    const [header, ...lines] = csvRows(columns, rows);
    return [
      [...header, "unit (higher is better)"],
      ...lines.map((line, index) => [...line, units(rows[index])]),
    ];
  };
}

function comparisonTable(title, naming, rows, view, firstRows = 25) {
  const options = { toCsv: withUnits(([first]) => view.measure.per(first.unit)), firstRows };
  return table(`${view.measure.name} ${title}`, [...naming, ...deviceColumns(view)], rows, options);
}

function byBenchmark(rows) {
  const order = unique([...LEADING, ...page.cases.map((row) => row.benchmark)]);
  return [...rows].sort((a, b) => order.indexOf(a.benchmark) - order.indexOf(b.benchmark));
}

// Rows that two devices share lead, and rows without any figure go last.
function comparableFirst(rows) {
  const rank = (row) => Math.min(2, row.cells.filter((cell) => cell.value).length);
  return [...rows].sort((a, b) => rank(b) - rank(a));
}

function summaryPanel(rows, view) {
  const groups = grouped(byBenchmark(byPrecision(rows, (row) => row.precision)), (row) =>
    JSON.stringify([row.benchmark, row.precision, row.unit]),
  ).map(([, own]) => ({
    ...own[0],
    total: own.length,
    ...summed(own, view.shown, view.measure, view.baseline),
  }));
  const lines = comparableFirst(groups).map(({ benchmark, precision, unit, cells, count, total }) => [
    { text: `${benchmark} ${precision}`.trim(), unit },
    { text: count === total ? String(count) : `${count} of ${total}`, value: count },
    ...comparedCells(
      cells,
      unit,
      view,
      count > 1 ? () => showCases(benchmark, precision) : undefined,
    ),
  ]);
  const naming = [
    { header: "benchmark", wrap: true },
    { header: "cases", numeric: true },
  ];
  const against = view.key === "speedup" ? ` over ${view.baseline.label}` : "";
  const hint = `Higher is better. ${METHODS[view.key]} Each is a geometric mean over the cases that its row's devices share, so compare along a row only.`;
  return panel(
    `${view.measure.name}${against}`,
    hint,
    summaryChart(groups, view),
    comparisonTable("by benchmark", naming, lines, view),
  );
}

function showCases(benchmark, precision) {
  setState({ benchmark, precision: precision || null });
  required("#cases").focus();
}

// Benchmarks differ in their unit of work, so all but the shares are drawn as ratios.
function summaryChart(groups, { shown, baseline, key, measure }) {
  const isShare = key === "ceiling";
  const reference = (group) => (isShare ? 1 : group.cells[shown.indexOf(baseline)].value);
  const drawn = groups.filter(
    (group) =>
      reference(group) && group.cells.filter((cell) => cell.value).length > (isShare ? 0 : 1),
  );
  if (drawn.length === 0) return null;
  const series = shown.map((device, index) => ({
    name: device.label,
    ...deviceLook(device),
    size: 10,
    points: drawn.map((group, y) => {
      const { value, results: ids } = group.cells[index];
      return {
        x: value && value / reference(group),
        y,
        results: unique([...ids, ...(isShare ? [] : group.cells[shown.indexOf(baseline)].results)]),
        label: counted(group.count, "like case"),
      };
    }),
  }));
  const x = isShare
    ? { title: "% of ceiling", zero: true, write: percent }
    : { title: "× baseline", log: true, write: times };
  return chart({
    title: measure.name,
    x: { ...x, better: "higher" },
    y: { names: drawn.map((group) => `${group.benchmark} ${group.precision}`.trim()) },
    series,
    shapes: [guideLine("x", isShare ? 100 : 1)],
    height: 70 + 22 * drawn.length,
    withTable: false,
  });
}

function casesPanel(rows, view) {
  const valued = byBenchmark(rows).map((row) => ({
    ...row,
    cells: valuesOf(row, view.shown, view.measure, view.baseline),
  }));
  const lines = comparableFirst(valued).map((row) => [
    { text: `${row.benchmark} ${row.name}`, unit: row.unit },
    ...comparedCells(row.cells, row.unit, view),
  ]);
  const hint = `${view.measure.name}; higher is better. ${METHODS[view.key]} A row holds only cases with the same axes, data and method.`;
  // Each cell is a button and a bar, and a filter waits for all of them.
  const firstRows = view.shown.length > 4 ? 10 : 25;
  const node = panel(
    "Case by case",
    hint,
    comparisonTable("by case", [{ header: "case", wrap: true }], lines, view, firstRows),
  );
  return Object.assign(node, { id: "cases", tabIndex: -1 });
}

function ceilingsPanel(shown, cards, baseline) {
  const owners = [
    ...shown.map((device) => ({ name: device.name, device, ceilings: rowsOf("ceilings", device) })),
    ...cards.map((card) => ({ name: `${card.name} (vendor)`, card, ceilings: card.ceilings })),
  ];
  const kinds = grouped(
    owners.flatMap((owner) => owner.ceilings),
    (row) => row.name,
  ).map(([, own]) => own);
  if (kinds.length === 0) return notMeasured("No ceiling is known", "hardware");
  const cell = ({ device, card, ceilings }, alike) => {
    const own = ceilings.find((row) => alike.includes(row));
    const lack = card ? "none published" : "none measured";
    if (!own) return { text: lack, draw: () => missing(lack) };
    const base = device !== baseline && alike.find((row) => row.position === baseline.position);
    const text =
      significant(own.value) +
      (own.probe ? " probe" : "") +
      (base ? ` (${times(own.value / base.value)})` : "");
    const look = { ...own, vendor: Boolean(card), colour: card ? GREY : deviceLook(device).colour };
    const ids = [own, base].flatMap((row) => row?.results ?? []);
    const draw = () => [
      card ? [vendorFigure(text), badgesOf(ids)] : figure(text, ids),
      bar(look, largest(alike.map((row) => row.value))),
    ];
    return { text, value: own.value, results: ids, draw };
  };
  const columns = kinds.map(([row]) => ({
    header: ceilingName(row),
    unit: row.unit,
    better: "higher",
    numeric: true,
    wrap: true,
  }));
  const rows = owners.map((owner) => [
    { text: owner.name, draw: () => (owner.device ? deviceName(owner.device) : owner.name) },
    ...kinds.map((alike) => cell(owner, alike)),
  ]);
  const hint = [
    owners.length > 1
      ? `In brackets: as a ratio to ${baseline.label}.`
      : "To set a GPU beside it, add one from the vendor's figures above.",
    cards.length > 0 && " A vendor's figure is a published peak, and no measurement.",
  ];
  return panel(
    "Ceilings",
    hint,
    table("Ceilings", [{ header: "device", wrap: true }, ...columns], rows),
  );
}
