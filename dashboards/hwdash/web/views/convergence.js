// Whether training survives each precision: the advice, the curves, the NaNs and their causes.

import { bar } from "hwdash/bars.js";
import { chartPanels } from "hwdash/charts.js";
import { grouped, largest, results, rowsOf, unique } from "hwdash/data.js";
import { el, folded, list, notMeasured, panel, part } from "hwdash/dom.js";
import { badge, figure, missing } from "hwdash/figures.js";
import { filter, oneDevice, oneOf } from "hwdash/filters.js";
import { significant, times, withPrefix } from "hwdash/format.js";
import { colourOf } from "hwdash/looks.js";
import { headroomPanel } from "hwdash/views/headroom.js";
import { findingsPanel, hasTables, resultTables } from "hwdash/results.js";
import { table } from "hwdash/table.js";

const VERDICTS = {
  matches: ["matches fp32", "good"],
  rejected: ["rejected", "bad"],
  undecided: ["undecided", ""],
};

export function convergenceView() {
  const device = oneDevice(hasTables("convergence"));
  if (!hasTables("convergence")(device.value)) {
    return {
      controls: [device.node],
      body: [notMeasured("No model was trained on this device", "convergence")],
    };
  }
  const { tasks, advice: everyAdvice, findings, headrooms } = device.value;
  const every = rowsOf("training", device.value);
  const names = tasks.map((own) => own.name);
  const name = oneOf("task", "Task", names, everyAdvice[0]?.tasks[0]);
  const precision = filter(
    "precision",
    "Precision",
    every.map((row) => row.precision),
  );
  const task = tasks.find((own) => own.name === name.value);
  const advice = everyAdvice.find((own) => own.tasks.includes(name.value));
  const kept = (entries) => entries.filter((entry) => precision.keeps(entry.precision));
  const rows = every.filter((row) => row.task === name.value);
  const ids = new Set(rows.flatMap((row) => row.results).map((id) => results.get(id)));
  const keeps = (result) =>
    precision.keeps(result.precision) &&
    (result.benchmark !== "convergence" || result.status !== "ok" || ids.has(result));
  return {
    controls: [device.node, names.length > 0 && name.node, precision.node],
    body: [
      advice && advicePanel(advice, kept(advice.candidates)),
      task &&
        kept(rows).length > 0 && [
          atOneRate(device.value, rows, precision, advice),
          outcomes(task, kept(rows)),
          nanCauses(task, kept(task.causes)),
        ],
      // A job that has only been screened is no task yet.
      headrooms
        .filter(
          ({ workload }) =>
            workload === task?.workload || !tasks.some((own) => own.workload === workload),
        )
        .map(headroomPanel),
      findingsPanel(findings.convergence, keeps),
      resultTables(device.value, "convergence", keeps),
    ],
  };
}

function advicePanel(advice, candidates) {
  const most = largest(candidates.map((own) => own.speed?.[0]));
  const speed = ({ speed: known, precision, timed }) => {
    if (!known?.[0]) return { text: "not timed", draw: () => missing("not timed") };
    const [value, low, high] = known;
    const span = low === high ? "" : ` (${significant(low)}–${significant(high)})`;
    const draw = () => [
      figure(times(value) + span, timed),
      bar({ value, colour: colourOf(precision) }, most),
    ];
    return { text: times(value), value, note: span.trim(), results: timed, draw };
  };
  const verdict = ([text, kind]) => ({ text, draw: () => badge(text, kind) });
  const columns = [
    { header: "recipe and kernel", wrap: true },
    { header: "verdict" },
    {
      header: "step speed",
      unit: `× ${advice.baseline ?? "fp32"}`,
      better: "higher",
      numeric: true,
      wrap: true,
    },
    { header: "memory", unit: "bytes", better: "lower", numeric: true },
    { header: "evidence", wrap: true },
  ];
  const rows = candidates.map((own) => [
    { text: own.name, results: own.results },
    verdict(VERDICTS[own.verdict]),
    speed(own),
    { text: own.memory ? withPrefix(own.memory, "B") : "", value: own.memory },
    own.reason,
  ]);
  const title = `What to train with: ${advice.subject}`;
  const hint =
    advice.timed_on && `Whichever task is chosen, speed and memory are those of ${advice.timed_on}.`;
  const parts = [["What a verdict rests on", advice.caveats], ...advice.questions];
  return panel(title, hint, [
    el("p", { class: "headline" }, advice.choice),
    table(title, columns, rows, { firstRows: 8 }),
    folded("What a verdict rests on, and further questions", () =>
      el(
        "div",
        { class: "stack" },
        parts.map(([own, texts]) => part(own, list("findings", texts))),
      ),
    ),
  ]);
}

// At first, at the rate at which most runs failed.
function atOneRate(device, every, precision, advice) {
  const failures = (rows) => rows.reduce((sum, row) => sum + row.seeds - row.matches, 0);
  const rates = grouped(every, (row) => String(row.lr));
  const [[hardest]] = [...rates].sort(([, a], [, b]) => failures(b) - failures(a));
  const lr = oneOf("lr", "Learning rate", every.map((row) => String(row.lr)), hardest);
  const ids = every
    .filter((row) => String(row.lr) === lr.value)
    .filter((row) => precision.keeps(row.precision) || row.name === advice?.baseline)
    .flatMap((row) => row.results);
  const shown = new Set(ids.map((id) => results.get(id)));
  return [
    el("div", { class: "actions" }, lr.node),
    chartPanels(device, "convergence", (result) => shown.has(result)),
  ];
}

function outcomes(task, rows) {
  const rates = unique(rows.map((row) => row.lr));
  const cell = (row) => {
    if (!row) return { text: "not run", draw: () => missing("not run") };
    const value = row.seeds - row.matches - row.better;
    const kinds = Object.entries({
      NaN: row["non-finite"],
      diverged: row.diverged,
      degraded: row.degraded,
    });
    const failures = kinds.filter(([, count]) => count).map(([kind, count]) => `${count} ${kind}`);
    const text = `${failures.join(", ") || "none"} of ${row.seeds}${row.own_rate}`;
    const style = `--heat: ${value && 15 + (45 * value) / row.seeds}%`;
    const draw = () => el("span", { class: "heat", style }, figure(text, row.results));
    return { text, value, note: text, results: row.results, draw };
  };
  const lines = grouped(rows, (row) => row.name).map(([name, own]) => [
    name,
    ...rates.map((lr) => cell(own.find((row) => row.lr === lr))),
  ]);
  const columns = rates.map((lr) => ({ header: `lr ${lr}`, numeric: true }));
  const hint = `Runs of ${task.name} that went NaN, diverged, or ended with a worse loss than fp32.`;
  const naming = { header: "recipe and kernel", wrap: true };
  return panel(
    "Failed runs",
    hint,
    table("Failed runs", [naming, ...columns], lines, { firstRows: 15 }),
  );
}

function nanCauses(task, causes) {
  const title = `Why runs of ${task.name} died`;
  if (causes.length === 0) return panel(title, "None of the runs shown stopped being finite.");
  const columns = [
    { header: "recipe and kernel", wrap: true },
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
    table(title, columns, rows, { firstRows: 5 }),
  );
}
