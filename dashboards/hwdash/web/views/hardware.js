// What one device delivers, with the vendor's figures for the cards that the reader has added.

import { chartPanels } from "hwdash/charts.js";
import { notMeasured } from "hwdash/dom.js";
import { oneDevice, pickedVendors } from "hwdash/filters.js";
import { times } from "hwdash/format.js";
import { colourOf } from "hwdash/looks.js";
import { bestRates } from "hwdash/published.js";
import { findingsPanel, hasTables, resultTables } from "hwdash/results.js";

export function hardwareView() {
  const [device, vendors] = [oneDevice(hasTables("hardware")), pickedVendors()];
  const shown = device.value;
  if (!hasTables("hardware")(shown)) {
    return {
      controls: [device.node],
      body: [notMeasured("This device's hardware was not probed", "hardware")],
    };
  }
  const rest = [findingsPanel(shown.findings.hardware), resultTables(shown, "hardware")];
  if (shown.published) return { controls: [device.node], body: [bestRates(shown), rest] };
  const published = { roofline: vendorRoof, precisions: vendorRatios };
  const more = (chart) =>
    vendors.value.flatMap((card, turn) => published[chart.name]?.(card, chart, turn) ?? []);
  return {
    controls: [device.node, vendors.node],
    body: [chartPanels(shown, "hardware", () => true, more), rest],
  };
}

function vendorRoof({ name, ceilings: [memory, ...peaks] }, { part, series: [roof] }, turn) {
  const peak = peaks.find((own) => own.name === part)?.value;
  if (!peak) return [];
  const corner = (1e3 * peak) / memory.value;
  const ends = [roof.points[0].x, corner, Math.max(roof.points.at(-1).x, 4 * corner)];
  return {
    name: `${name} ${part} (vendor)`,
    colour: colourOf(part),
    dash: ["dash", "dot", "dashdot"][turn % 3],
    points: ends.map((x) => ({ x, y: Math.min((x * memory.value) / 1e3, peak) })),
  };
}

function vendorRatios({ name: group, ceilings: [, ...peaks] }) {
  const wide = peaks.find((own) => own.name === "fp32").value;
  return peaks.map(({ name, value }) => ({
    group,
    vendor: true,
    colour: colourOf(name),
    points: [{ x: value / wide, y: name, text: times(value / wide) }],
  }));
}
