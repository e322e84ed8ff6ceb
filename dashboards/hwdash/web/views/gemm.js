// What each precision and reduction mode buys in speed, and costs in error.

import { chart } from "hwdash/chart.js";
import { grouped, results, rowsOf } from "hwdash/data.js";
import { notMeasured, panel, sideBySide } from "hwdash/dom.js";
import { badge } from "hwdash/figures.js";
import { filter, oneDevice } from "hwdash/filters.js";
import { GREY, modeLook } from "hwdash/looks.js";
import { findingsPanel, hasTables, resultsIn, resultTables } from "hwdash/results.js";

const ERROR_AXIS = {
  title: "Relative error",
  better: "lower",
  log: true,
  tick: (value) => value.toExponential(),
};

export function gemmView() {
  const device = oneDevice(hasTables("gemm"));
  if (!hasTables("gemm")(device.value)) {
    return { controls: [device.node], body: [notMeasured("No GEMM ran on this device", "gemm")] };
  }
  const values = (axis) => resultsIn(device.value, "gemm").map((result) => result.axes[axis]);
  const filters = Object.entries({
    dtype: filter("precision", "Precision", values("dtype")),
    mode: filter("mode", "Mode", values("mode")),
    shapes: filter("shape", "Shape", values("shapes")),
  });
  const keeps = (result) => filters.every(([axis, own]) => own.keeps(result.axes[axis]));
  const rows = rowsOf("gemm", device.value).filter((row) => keeps(results.get(row.results[0])));
  return {
    controls: [device.node, filters.map(([, own]) => own.node)],
    body: [
      speedAgainstError(rows.filter((row) => !row.emulated)),
      sideBySide(
        findingsPanel(device.value.findings.gemm),
        emulatedErrors(rows.filter((row) => row.emulated)),
      ),
      resultTables(device.value, "gemm", keeps),
    ],
  };
}

function modeName({ dtype, mode }) {
  return `${dtype} ${mode}`;
}

function speedAgainstError(rows) {
  if (rows.length === 0) return null;
  const point = (row) => ({
    x: row.rel_error,
    y: row.tflop_per_s,
    label: `${row.case}, ${modeName(row)}`,
    results: row.results,
  });
  const isIdle = (row) => row.effect === "no effect";
  const modes = grouped(
    rows.filter((row) => !isIdle(row)),
    modeName,
  );
  const series = [
    {
      name: "a switch with no effect",
      colour: GREY,
      shape: "circle-open",
      size: 13,
      points: rows.filter(isIdle).map(point),
    },
    ...modes.map(([name, own]) => ({ name, ...modeLook(own[0]), points: own.map(point) })),
  ];
  const y = { title: "TFLOP/s", better: "higher", log: true };
  const hint = "A point for each shape, with its error against float64. The upper left is best.";
  return panel(
    "Speed against error",
    hint,
    chart({ title: "GEMM speed against error", x: ERROR_AXIS, y, series, height: 420 }),
  );
}

function emulatedErrors(rows) {
  if (rows.length === 0) return null;
  const modes = grouped(rows, modeName);
  const series = modes.map(([, own], y) => {
    const { colour, shape } = modeLook(own[0]);
    return {
      colour,
      shape: `${shape}-open`,
      points: own.map((row) => ({ x: row.rel_error, y, label: row.case, results: row.results })),
    };
  });
  const y = { names: modes.map(([name]) => name) };
  const hint =
    "A model of a GPU's rounding, so it has no speed, and is no measurement of this device.";
  const drawing = chart({
    title: "Emulated GEMM error",
    x: ERROR_AXIS,
    y,
    series,
    height: 70 + 26 * modes.length,
  });
  return panel(["Error of each mode ", badge("emulated", "source")], hint, drawing);
}
