// Set the picked devices' like cases against each other.

import { unique } from "hwdash/data.js";
import { percent, times, withPrefix } from "hwdash/format.js";
import { state } from "hwdash/state.js";

function hourlyPrice(device) {
  const price = Number(state().get(`price-${device.id}`));
  return price > 0 && Number.isFinite(price) ? price : NaN;
}

// `of` takes a device's cell of a case, the device, and the baseline's cell. `lack` says why a case
// that ran has no value, and `per` turns a unit of work into the measure's own.
export const MEASURES = new Map([
  [
    "speedup",
    {
      name: "Speed-up",
      of: (cell, _, base) => cell.rate / base?.rate,
      lack: "baseline lacks it",
      per: () => "×",
      write: times,
    },
  ],
  [
    "rate",
    { name: "Speed", of: (cell) => cell.rate, per: (unit) => `${unit}/s`, write: withPrefix },
  ],
  [
    "ceiling",
    {
      name: "Share of the ceiling",
      of: (cell) => cell.ceiling,
      lack: "no ceiling",
      per: () => "%",
      write: percent,
    },
  ],
  [
    "joule",
    {
      name: "Work per joule",
      of: (cell) => cell.per_joule,
      lack: "no reliable power",
      per: (unit) => `${unit}/J`,
      write: withPrefix,
    },
  ],
  [
    "dollar",
    {
      name: "Work per dollar",
      of: (cell, device) => (3600 * cell.rate) / hourlyPrice(device),
      lack: "no price",
      per: (unit) => `${unit}/$`,
      write: withPrefix,
    },
  ],
]);

// For each device a `value`, or else the `lack` that explains why it has none.
export function valuesOf(row, picked, measure, baseline) {
  return picked.map((device) => {
    const cell = row.cells[device.position];
    if (!cell) return { lack: "not run", results: [] };
    if (!cell.rate) return { lack: cell.lack, results: [cell.result] };
    const base = row.cells[baseline.position];
    const value = measure.of(cell, device, base);
    if (!(value > 0)) return { lack: measure.lack, results: [] };
    // A ratio is only as sound as both of its sides.
    const isRatio = measure === MEASURES.get("speedup");
    return { value, results: unique([cell.result, ...(isRatio ? [base.result] : [])]) };
  });
}

// Geometric means over the same cases: those shared by all the devices that have any of them.
export function summed(rows, picked, measure, baseline) {
  const every = rows.map((row) => valuesOf(row, picked, measure, baseline));
  const takesPart = picked.map((_, index) => every.some((cells) => cells[index].value));
  const shared = every.filter((cells) =>
    cells.every((cell, index) => cell.value || !takesPart[index]),
  );
  const cells = picked.map((_, index) => {
    if (!takesPart[index]) {
      const lacks = every.map((own) => own[index].lack);
      return { lack: lacks.find((lack) => lack !== "not run") ?? "not run", results: [] };
    }
    if (shared.length === 0) return { lack: "no case in common", results: [] };
    const logs = shared.map((own) => Math.log(own[index].value));
    const value = Math.exp(logs.reduce((sum, log) => sum + log) / logs.length);
    return { value, results: shared.flatMap((own) => own[index].results) };
  });
  return { cells, count: takesPart.includes(true) ? shared.length : 0 };
}
