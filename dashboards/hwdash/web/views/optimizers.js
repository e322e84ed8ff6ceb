// Which kernel steps fastest on one device, and how close it comes to the ceiling.

import { bars } from "hwdash/bars.js";
import { chart } from "hwdash/chart.js";
import { byPrecision, grouped, rowsOf, unique } from "hwdash/data.js";
import { el, notMeasured, panel, sideBySide } from "hwdash/dom.js";
import { badge, doubtsAbout, figure } from "hwdash/figures.js";
import { filter, oneDevice, oneOf } from "hwdash/filters.js";
import { duration, percent, significant, times, withPrefix } from "hwdash/format.js";
import { colourOf, GREY, kernelLook } from "hwdash/looks.js";
import { hasTables, resultsIn, resultTables } from "hwdash/results.js";
import { table } from "hwdash/table.js";

export function optimizersView() {
  const device = oneDevice(hasTables("optimizers"));
  if (!hasTables("optimizers")(device.value)) {
    return {
      controls: [device.node],
      body: [notMeasured("No optimizer was timed on this device", "optimizers")],
    };
  }
  const cases = resultsIn(device.value, "optimizers");
  const ruleOf = (result) => result.axes.optimizer ?? result.benchmark;
  const rules = cases.map(ruleOf);
  const usual = rules.find((rule) => rule === "adamw");
  const optimizer = oneOf("optimizer", "Optimizer", rules, usual);
  const own = cases.filter((result) => ruleOf(result) === optimizer.value);
  const precision = filter(
    "precision",
    "Precision",
    own.map((result) => result.precision),
  );
  const steps = rowsOf("steps", device.value).filter(
    (row) => row.optimizer === optimizer.value && precision.keeps(row.dtype),
  );
  const models = [...steps.filter((row) => !row.sweep), ...own.map((result) => result.axes)];
  const shapes = oneOf("shapes", "Model", models.map((row) => row.shapes).filter(Boolean));
  const keeps = (result) =>
    ruleOf(result) === optimizer.value &&
    precision.keeps(result.precision) &&
    result.axes.shapes === shapes.value;
  const onModel = steps.filter((row) => row.shapes === shapes.value);
  return {
    controls: [device.node, optimizer.node, shapes.node, precision.node],
    body: [
      sideBySide(
        stepTimes(onModel.filter((row) => row.median_ms > 0)),
        ceilingShares(onModel.filter((row) => row.ceiling_pct > 0)),
      ),
      speedAgainstMemory(
        rowsOf("trade_offs", device.value).filter(
          (row) =>
            row.optimizer === optimizer.value &&
            row.shapes === shapes.value &&
            precision.keeps(row.dtype),
        ),
      ),
      againstPeers(steps.filter((row) => row.state === row.dtype)),
      sizeSweep(steps.filter((row) => row.sweep && row.state === row.dtype)),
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
    text: duration(row.median_ms),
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
  const multiplies = rows.some((row) => row.ceiling_tflop_per_s > 0);
  const rate = (row) =>
    multiplies ? `${significant(row.tflop_per_s)} TFLOP/s` : `${significant(row.gb_per_s)} GB/s`;
  const share = (row) => ({
    ...row,
    value: row.ceiling_pct,
    text: `${percent(row.ceiling_pct)}, ${rate(row)}`,
  });
  const line = multiplies ? "the fastest product in each one's precision" : "what a probe streamed";
  const hint = [
    `Higher is better. The dashed line is ${line} in the same rounds.`,
    rows.some((row) => row.ceiling_pct >= 100.5) &&
      " Over 100%, a kernel is level with the probe or has beaten it: the true ceiling is higher.",
  ];
  return panel(
    "Share of the ceiling",
    hint,
    doubtsAbout(rows),
    bars(byKind(rows).map(share), { guide: 100 }),
  );
}

const VERDICTS = [
  { verdict: "matches", name: "trains as fp32 does", shape: "circle", colour: "#009E73" },
  { verdict: "undecided", name: "not enough evidence", shape: "diamond", colour: "#E69F00" },
  { verdict: "rejected", name: "fails in training", shape: "x", colour: "#D55E00" },
  { verdict: "untrained", name: "not trained here", shape: "circle-open", colour: GREY },
];

// What each way of keeping weights and state costs, and whether a model still learns with it.
function speedAgainstMemory(rows) {
  if (unique(rows.map((row) => Math.round(row.bytes_per_param))).length < 2) return null;
  const point = (row) => ({
    x: row.bytes_per_param,
    y: row.params_per_s,
    label: `${row.impl}, ${stepsKind(row)}`,
    results: row.results,
  });
  const series = VERDICTS.map(({ verdict, ...look }) => ({
    ...look,
    size: 10,
    points: rows.filter((row) => row.verdict === verdict).map(point),
  }));
  // Many points lie together. So of each size, only the fastest and the slowest that were trained
  // have names: one above its mark, and one beside it.
  const name = (row, place) => ({
    x: row.bytes_per_param,
    y: Math.log10(row.params_per_s),
    text: row.impl,
    ...place,
  });
  const trained = rows
    .filter((row) => row.verdict !== "untrained")
    .sort((a, b) => b.params_per_s - a.params_per_s);
  const annotations = grouped(trained, (row) => Math.round(row.bytes_per_param)).flatMap(
    ([, [fastest, ...others]]) => [
      name(fastest, { yshift: 14 }),
      ...others.slice(-1).map((slowest) => name(slowest, { xanchor: "left", xshift: 8 })),
    ],
  );
  const tick = (value) => withPrefix(value).replace(/\.0+/, "");
  return panel(
    "Speed against memory",
    "Up and to the left is better. Bytes are the weight, gradient and state. The mark is the verdict on training runs with the same kernel and dtypes. Choose a point for its case.",
    chart({
      title: `Speed against bytes per parameter, ${rows[0].optimizer} on ${rows[0].shapes}`,
      x: { title: "Bytes per parameter", better: "lower" },
      y: { title: "Parameters per second", better: "higher", log: true, write: withPrefix, tick },
      series,
      annotations,
      height: 380,
    }),
  );
}

// hwoptim against whichever peer did best, on every model and size, so that a loss stands out.
function againstPeers(rows) {
  const contest = (group) => {
    const ours = group.find((row) => row.impl === "hwoptim");
    const first = ours && {
      peer: ours.baseline,
      value: ours.speedup,
      high: ours.speedup_high,
      row: ours,
    };
    const others = group
      .filter((row) => row.peer && row.impl !== ours?.baseline)
      .map((row) => ({ peer: row.impl, value: row.slowdown, high: row.slowdown_high, row }));
    const [closest] = [first, ...others]
      .filter((own) => own?.value > 0)
      .sort((a, b) => a.value - b.value);
    if (!closest) return { text: "" };
    const { peer, value, high, row } = closest;
    const draw = () => [
      high < 1 && badge("slower", "bad"),
      " ",
      figure(times(value), row.results),
      el("small", {}, peer),
    ];
    return {
      text: times(value),
      value,
      note: `over ${peer}`,
      results: row.results,
      draw,
      loses: high < 1,
    };
  };
  const dtypes = unique(byPrecision(rows, (row) => row.dtype).map((row) => row.dtype));
  const bySize = [...rows].sort((a, b) => a.sweep - b.sweep || a.params - b.params);
  const lines = grouped(bySize, (row) => row.shapes).map(([shapes, own]) => [
    shapes,
    ...dtypes.map((dtype) => contest(own.filter((row) => row.dtype === dtype))),
  ]);
  const contests = lines.flat().filter((cell) => cell.value);
  if (contests.length === 0) return null;
  const losses = contests.filter((cell) => cell.loses).length;
  const title = "hwoptim against the fastest peer";
  const columns = dtypes.map((header) => ({ header, numeric: true, better: "higher" }));
  const hint = `It is clearly slower in ${losses || "none"} of these ${contests.length}.`;
  return panel(title, hint, table(title, [{ header: "model" }, ...columns], lines));
}

// In one precision, and without the kernels that round with more care.
function sizeSweep(every) {
  const dtype = byPrecision(every, (row) => row.dtype).at(-1)?.dtype;
  const rows = every
    .filter((row) => row.dtype === dtype && !row.impl.startsWith("hwoptim-"))
    .sort((a, b) => a.params - b.params);
  if (rows.length === 0) return null;
  const points = (own, rate) =>
    own.map((row) => ({ x: row.params, y: row[rate], label: row.shapes, results: row.results }));
  const kernels = grouped(rows, (row) => row.impl).map(([name, own]) => ({
    name,
    ...kernelLook(name),
    line: true,
    points: points(own, "gb_per_s"),
  }));
  const sizes = grouped(rows, (row) => row.params).map(([, [first]]) => first);
  const ceiling = { name: "ceiling", colour: GREY, dash: "dash" };
  const tick = (value) => withPrefix(value).replace(/\.0+/, "");
  return panel(
    `One ${dtype} tensor of each size`,
    "From a cold cache. Small tensors show the cost of a call. A point above the line has beaten the probe.",
    chart({
      title: `GB/s against size, ${dtype}`,
      x: { title: "Parameters", log: true, write: withPrefix, tick },
      y: { title: "GB/s", better: "higher", zero: true },
      series: [...kernels, { ...ceiling, points: points(sizes, "ceiling_gb_per_s") }],
      height: 280,
    }),
  );
}
