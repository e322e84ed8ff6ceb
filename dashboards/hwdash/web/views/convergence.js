// Whether training survives each precision: the advice, the curves, the NaNs and their causes.

import { bar, bars } from "hwdash/bars.js";
import { chart } from "hwdash/chart.js";
import { grouped, largest, rowsOf, unique } from "hwdash/data.js";
import { el, notMeasured, panel, part, quiet, sideBySide } from "hwdash/dom.js";
import { badge, figure, missing } from "hwdash/figures.js";
import { filter, oneDevice, oneOf } from "hwdash/filters.js";
import { significant, times } from "hwdash/format.js";
import { colourOf, GREY, nthShape } from "hwdash/looks.js";
import { findingsList, findingsPanel, hasTables, resultTables } from "hwdash/results.js";
import { table } from "hwdash/table.js";

const VERDICTS = {
  matches: ["matches fp32", "good"],
  rejected: ["rejected", "bad"],
  undecided: ["undecided", ""],
};
const MOST_BANDS = 6;

export function convergenceView() {
  const device = oneDevice(hasTables("convergence"));
  const { tasks, findings } = device.value;
  if (!hasTables("convergence")(device.value)) {
    return {
      controls: [device.node],
      body: [notMeasured("No model was trained on this device", "convergence")],
    };
  }
  const every = rowsOf("training", device.value);
  const name = oneOf(
    "task",
    "Task",
    tasks.map((own) => own.name),
  );
  const precision = filter(
    "precision",
    "Precision",
    every.map((row) => row.precision),
  );
  const task = tasks.find((own) => own.name === name.value);
  const rows = every.filter((row) => precision.keeps(row.precision));
  const lr = oneOf(
    "lr",
    "Learning rate",
    every.filter((row) => row.task === name.value).map((row) => String(row.lr)),
  );
  const atRate = withLooks(every).filter(
    (row) =>
      row.task === name.value && String(row.lr) === lr.value && precision.keeps(row.precision),
  );
  const kept = (entries) => entries.filter((entry) => precision.keeps(entry.precision));
  return {
    controls: [device.node, name.node, lr.node, precision.node],
    body: [
      task && [
        advicePanel(task, kept(task.candidates)),
        atRate.length > 0 && sideBySide(lossCurves(atRate), timeToTarget(atRate)),
        nanHeatMap(rows),
        nanCauses(task, kept(task.causes)),
        panel(
          "Two questions of 16-bit training",
          null,
          task.questions.map(([question, answers]) =>
            part(question, findingsList(answers.map((text) => ({ text })))),
          ),
        ),
      ],
      findingsPanel(findings.convergence.slice(tasks.length)),
      resultTables(device.value, "convergence", (result) => precision.keeps(result.precision)),
    ],
  };
}

// A configuration has its precision's colour, and a shape of its own.
function withLooks(rows) {
  return rows.map((row) => {
    const index = unique(
      rows.filter((own) => own.precision === row.precision).map((own) => own.name),
    ).indexOf(row.name);
    const look = { name: row.name, colour: colourOf(row.precision), shape: nthShape(index) };
    return { ...row, look };
  });
}

function advicePanel(task, candidates) {
  const most = largest(candidates.map((own) => own.speed?.[0]));
  const speed = ({ speed: known, precision, results: ids }) => {
    if (!known?.[0])
      return {
        text: "no trusted time",
        results: ids,
        draw: () => figure(missing("no trusted time"), ids),
      };
    const [value, low, high] = known;
    const draw = () => [
      figure(`${times(value)} (${significant(low)}–${significant(high)})`, ids),
      bar({ value, colour: colourOf(precision) }, most),
    ];
    return { text: times(value), value, results: ids, draw };
  };
  const verdict = ([text, kind]) => ({ text, draw: () => badge(text, kind) });
  const columns = [
    { header: "configuration", wrap: true },
    { header: "verdict" },
    {
      header: "step speed, and its range",
      unit: `× ${task.baseline}`,
      better: "higher",
      numeric: true,
      wrap: true,
    },
    { header: "evidence", wrap: true },
  ];
  const rows = candidates.map((own) => [
    own.name,
    verdict(VERDICTS[own.verdict]),
    speed(own),
    own.reason,
  ]);
  return panel(`Training ${task.name}`, null, [
    el("p", { class: "headline" }, figure(task.headline, task.results)),
    task.decided &&
      quiet(
        task.bound,
        task.ties.length > 0 && ` As fast within noise: ${task.ties.join(", ")}.`,
        " ",
        el("code", {}, "hwbench advise"),
        " prints the lines that apply it.",
      ),
    table(`Advice for ${task.name}`, columns, rows, { firstRows: 8 }),
  ]);
}

function lossCurves(rows) {
  const points = (row, column) =>
    row.curve.map((point) => ({ x: point[0], y: point[column], results: row.results }));
  const bands = rows.map((row) => ({
    colour: row.look.colour,
    band: true,
    points: [...points(row, 3), ...points(row, 1).reverse()],
  }));
  // A run that diverges leaves the plot, so that the others can still be told apart.
  const first = Math.max(...rows.map((row) => row.curve[0]?.[3] ?? -Infinity));
  const lowest = Math.min(...rows.flatMap((row) => row.curve.map((point) => point[1] ?? Infinity)));
  const span = first - lowest || 1;
  const top = lowest + 1.12 * span;
  const deaths = rows.flatMap((row) =>
    row.deaths.map(([x, y]) => ({
      x,
      y: Math.min(y ?? top, top),
      spelled: "not finite",
      label: row.name,
      results: row.results,
    })),
  );
  const trivial = rows.find((row) => row.trivial_loss != null)?.trivial_loss;
  const steps = [0, largest(rows.map((row) => row.curve.at(-1)?.[0]))];
  const hint = `The median of the seeds${rows.length <= MOST_BANDS ? ", and a band over their range" : ""}. A curve that diverges leaves the plot.`;
  return panel(
    `Held-out loss at lr ${rows[0].lr}`,
    hint,
    chart({
      title: "Held-out loss",
      x: { title: "Step", write: String },
      y: { title: "Loss", better: "lower", layout: { range: [lowest - span / 20, top] } },
      series: [
        ...(rows.length <= MOST_BANDS ? bands : []),
        ...rows.map((row) => ({ ...row.look, line: "thin", size: 6, points: points(row, 2) })),
        {
          name: "a trivial predictor",
          colour: GREY,
          dash: "dash",
          points: steps.map((x) => ({ x, y: trivial })),
        },
        {
          name: "a run stops being finite",
          colour: "#D55E00",
          shape: "x",
          size: 12,
          points: deaths,
        },
      ],
      height: 340,
    }),
  );
}

function timeToTarget(rows) {
  const arrived = rows.filter(
    (row) => row["non-finite"] + row.diverged === 0 && row.seconds_to_target > 0,
  );
  const left = rows.length - arrived.length;
  const hint = [
    "Lower is better. Until the loss has made 90% of fp32's fall.",
    left > 0 && ` Not shown: ${left} that failed, never got there or have no time.`,
  ];
  return panel(
    "Time to the target loss",
    hint,
    bars(
      arrived
        .sort((a, b) => a.seconds_to_target - b.seconds_to_target)
        .map((row) => ({
          label: row.name,
          note: `loss ${row.final_loss?.toPrecision(4)}${row.degraded ? `, ${row.degraded} degraded` : ""}`,
          value: row.seconds_to_target,
          text: `${significant(row.seconds_to_target)} s`,
          colour: row.look.colour,
          results: row.results,
        })),
    ),
  );
}

function nanHeatMap(rows) {
  const place = (row) => `${row.task}, lr\u00a0${row.lr}`;
  const places = grouped(rows, (row) => row.task).flatMap(([, own]) => unique(own.map(place)));
  const cell = (row) => {
    if (!row) return { text: "not run", draw: () => missing("not run") };
    const value = (100 * row["non-finite"]) / row.seeds;
    // No NaN is not the same as convergence.
    const others = ["diverged", "degraded"]
      .filter((kind) => row[kind])
      .map((kind) => `${row[kind]} ${kind}`);
    const text = [`${row["non-finite"]}/${row.seeds}`, ...others].join(", ");
    const draw = () =>
      el(
        "span",
        { class: "heat", style: `--heat: ${value && 15 + 0.45 * value}%` },
        figure(text, row.results),
      );
    return { text, value, results: row.results, draw };
  };
  const lines = grouped(rows, (row) => row.name).map(([name, own]) => [
    name,
    ...places.map((at) => cell(own.find((row) => place(row) === at))),
  ]);
  const columns = [
    { header: "configuration", wrap: true },
    ...places.map((header) => ({
      header: `${header} (% of seeds)`,
      node: header,
      numeric: true,
      wrap: true,
    })),
  ];
  return panel(
    "NaN heat map",
    "Lower is better. Runs that stopped being finite, out of all seeds, for every task.",
    table("NaN heat map", columns, lines),
  );
}

function nanCauses(task, causes) {
  const title = `Why runs of ${task.name} died`;
  if (causes.length === 0) return panel(title, "None of the runs shown stopped being finite.");
  const columns = [
    { header: "configuration", wrap: true },
    { header: "lr" },
    { header: "seeds" },
    { header: "cause, in the first of them", wrap: true },
    { header: "remedy", wrap: true },
  ];
  const rows = causes.map((own) => [
    { text: own.name, results: own.results },
    own.lr,
    `${own.results.length} of ${own.seeds}`,
    own.autopsy,
    own.remedy,
  ]);
  return panel(
    title,
    "Each was replayed with a check after every phase.",
    table(title, columns, rows),
  );
}
