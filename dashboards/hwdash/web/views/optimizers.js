// Which kernel steps fastest on one device, and how close it comes to the ceiling.

import { bars } from "hwdash/bars.js";
import { chart } from "hwdash/chart.js";
import { byPrecision, grouped, rowsOf } from "hwdash/data.js";
import { notMeasured, panel, part, sideBySide } from "hwdash/dom.js";
import { doubtsAbout } from "hwdash/figures.js";
import { filter, oneDevice, oneOf } from "hwdash/filters.js";
import { percent, significant, times, withPrefix } from "hwdash/format.js";
import { colourOf, GREY, kernelLook } from "hwdash/looks.js";
import { hasTables, resultsIn, resultTables } from "hwdash/results.js";

export function optimizersView() {
  const device = oneDevice(hasTables("optimizers"));
  if (!hasTables("optimizers")(device.value)) {
    return {
      controls: [device.node],
      body: [notMeasured("No optimizer was timed on this device", "optimizers")],
    };
  }
  const every = rowsOf("steps", device.value);
  const optimizer = oneOf(
    "optimizer",
    "Optimizer",
    every.map((row) => row.optimizer),
  );
  const precision = filter(
    "precision",
    "Precision",
    resultsIn(device.value, "optimizers").map((own) => own.precision),
  );
  const steps = every.filter(
    (row) => row.optimizer === optimizer.value && precision.keeps(row.dtype),
  );
  const models = steps.filter((row) => !row.sweep);
  const shapes = oneOf(
    "shapes",
    "Model",
    [...models, ...steps].map((row) => row.shapes),
  );
  const keeps = ({ precision: own, axes }) =>
    precision.keeps(own) &&
    (axes.optimizer ?? optimizer.value) === (optimizer.value ?? axes.optimizer);
  return {
    controls: [device.node, optimizer.node, shapes.node, precision.node],
    body: [
      sideBySide(
        stepTimes(steps.filter((row) => row.shapes === shapes.value && row.median_ms > 0)),
        ceilingShares(steps.filter((row) => row.shapes === shapes.value && row.ceiling_pct > 0)),
      ),
      speedups(models.filter((row) => !row.peer && row.speedup > 0)),
      sizeSweep(steps),
      resultTables(device.value, "optimizers", keeps),
    ],
  };
}

function stepsKind({ dtype, state: moments }) {
  return `${dtype} weights, ${moments} state`;
}

// Fastest first within each precision, so that the two panels line up.
function byKind(rows) {
  return grouped(
    byPrecision(rows, (row) => row.dtype),
    stepsKind,
  ).flatMap(([group, own]) =>
    own
      .sort((a, b) => a.median_ms - b.median_ms)
      .map((row) => ({ ...row, group, label: row.impl, colour: colourOf(row.dtype) })),
  );
}

function stepTimes(rows) {
  if (rows.length === 0) return null;
  const timed = (row) => ({
    ...row,
    value: row.median_ms,
    low: row.median_low_ms,
    high: row.median_high_ms,
    text: `${significant(row.median_ms)} ms`,
  });
  const hint = "Lower is better. The median from a cold cache, with its 95% interval.";
  return panel(
    `One ${rows[0].optimizer} step on ${rows[0].shapes}`,
    hint,
    doubtsAbout(rows),
    bars(byKind(rows).map(timed)),
  );
}

function ceilingShares(rows) {
  if (rows.length === 0) return null;
  const share = (row) => ({
    ...row,
    value: row.ceiling_pct,
    text: `${percent(row.ceiling_pct)}, ${significant(row.gb_per_s)} GB/s`,
  });
  const hint = "Higher is better. The dashed line is the bandwidth measured in the same rounds.";
  return panel(
    "Share of the ceiling",
    hint,
    doubtsAbout(rows),
    bars(byKind(rows).map(share), { guide: 100 }),
  );
}

function speedups(rows) {
  if (rows.length === 0) return null;
  const gain = (row) => ({
    group: `${row.shapes}, over ${row.baseline}`,
    label: row.impl === "hwoptim" ? stepsKind(row) : `${stepsKind(row)}, ${row.impl}`,
    value: row.speedup,
    low: row.speedup_low,
    high: row.speedup_high,
    text: times(row.speedup),
    colour: colourOf(row.dtype),
    results: row.results,
  });
  const hint =
    "Higher is better. hwoptim, or the kernel named, in device time, with the 95% interval.";
  return panel(
    `Speed-up of ${rows[0].optimizer} on each model`,
    hint,
    doubtsAbout(rows),
    bars(
      grouped(rows, (row) => row.shapes).flatMap(([, own]) =>
        byPrecision(own, (row) => row.dtype).map(gain),
      ),
      { guide: 1 },
    ),
  );
}

function sizeSweep(steps) {
  const sweep = steps
    .filter((row) => row.sweep && row.state === row.dtype)
    .sort((a, b) => a.params - b.params);
  if (sweep.length === 0) return null;
  const charts = grouped(sweep, stepsKind).map(([title, rows]) => {
    const points = (own, rate) =>
      own.map((row) => ({ x: row.params, y: row[rate], label: row.shapes, results: row.results }));
    const kernelSeries = grouped(rows, (row) => row.impl).map(([name, own]) => ({
      name,
      ...kernelLook(name),
      line: true,
      points: points(own, "gb_per_s"),
    }));
    const ceilings = points(
      grouped(rows, (row) => row.params).map(([, [first]]) => first),
      "ceiling_gb_per_s",
    );
    return part(
      title,
      chart({
        title: `GB/s against size, ${title}`,
        x: {
          title: "Parameters",
          log: true,
          write: withPrefix,
          tick: (value) => withPrefix(value).replace(/\.0+/, ""),
        },
        y: { title: "GB/s", better: "higher", zero: true },
        series: [
          ...kernelSeries,
          { name: "ceiling", colour: GREY, dash: "dash", points: ceilings },
        ],
        height: 250,
      }),
    );
  });
  return panel(
    "One tensor of each size",
    "From a cold cache. Small tensors show the cost of a call.",
    sideBySide(...charts),
  );
}
