// What each precision and reduction mode buys in speed, and costs in error.

import { chartPanels } from "hwdash/charts.js";
import { results } from "hwdash/data.js";
import { notMeasured } from "hwdash/dom.js";
import { filter, oneDevice } from "hwdash/filters.js";
import { ratesByShape } from "hwdash/published.js";
import { findingsPanel, hasTables, resultsIn, resultTables } from "hwdash/results.js";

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
  return {
    controls: [device.node, filters.map(([, own]) => own.node)],
    body: [
      device.value.published &&
        ratesByShape(device.value, (row) => keeps(results.get(row.results[0]))),
      chartPanels(device.value, "gemm", keeps),
      findingsPanel(device.value.findings.gemm, keeps),
      resultTables(device.value, "gemm", keeps),
    ],
  };
}
