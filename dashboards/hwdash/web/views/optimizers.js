// Which kernel steps fastest on one device, and how close it comes to the ceiling.

import { bars } from "hwdash/bars.js";
import { chartPanels } from "hwdash/charts.js";
import { byPrecision, grouped, rowsOf, unique } from "hwdash/data.js";
import { el, notMeasured, panel, sideBySide } from "hwdash/dom.js";
import { badge, doubtsAbout, figure } from "hwdash/figures.js";
import { filter, oneDevice, oneOf } from "hwdash/filters.js";
import { duration, percent, significant, times } from "hwdash/format.js";
import { colourOf } from "hwdash/looks.js";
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
  const isOfRule = (result) => ruleOf(result) === optimizer.value && precision.keeps(result.precision);
  const keeps = (result) => isOfRule(result) && result.axes.shapes === shapes.value;
  const onModel = steps.filter((row) => row.shapes === shapes.value);
  return {
    controls: [device.node, optimizer.node, shapes.node, precision.node],
    body: [
      sideBySide(
        stepTimes(onModel.filter((row) => row.median_ms > 0)),
        ceilingShares(onModel.filter((row) => row.ceiling_pct > 0)),
      ),
      chartPanels(device.value, "optimizers", (result, { name }) =>
        name === "sweep" ? isOfRule(result) : keeps(result),
      ),
      againstPeers(steps.filter((row) => row.state === row.dtype)),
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
