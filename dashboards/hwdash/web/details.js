// What lies behind a figure: its samples, its environment and the command that repeats it.

import { chart, discardCharts } from "hwdash/chart.js";
import { devices, largest, results, runs } from "hwdash/data.js";
import { el, fill, folded, part, quiet, required } from "hwdash/dom.js";
import { badge, marksText } from "hwdash/figures.js";
import { choice } from "hwdash/filters.js";
import { betterText } from "hwdash/format.js";
import { deviceLook, GREY } from "hwdash/looks.js";
import { pairs } from "hwdash/results.js";
import { setState, state } from "hwdash/state.js";
import { table } from "hwdash/table.js";

const dialog = /** @type {HTMLDialogElement} */ (required("dialog"));
const SAMPLED_TIMES = new Map([
  ["time_ms", { name: "time", shape: "circle" }],
  ["wall_ms", { name: "wall time", shape: "square-open" }],
  ["control_ms", { name: "its control", shape: "triangle-up-open" }],
]);

dialog.onclick = (event) => event.target === dialog && isOutside(event) && dialog.close();
dialog.onclose = () =>
  !dialog.open && state().has("result") && setState({ result: null, nth: null });

function isOutside({ clientX: x, clientY: y }) {
  const { left, right, top, bottom } = dialog.getBoundingClientRect();
  return x < left || x > right || y < top || y > bottom;
}

export function showDetails() {
  discardCharts(dialog);
  const wanted = state().get("result");
  if (wanted === null) return dialog.close();
  const ids = wanted.split(".").filter((id) => results.has(id));
  const options = ids.map((id) => [
    id,
    [results.get(id).title, marksText([id])].filter(Boolean).join(", "),
  ]);
  const nth = choice("nth", `One of the ${ids.length} results behind this figure`, options);
  const result = results.get(nth.value);
  const title = result
    ? [
        result.title,
        " ",
        badge(result.provenance, result.provenance === "measured" ? "" : "source"),
      ]
    : "That result is not on this page";
  fill(
    dialog,
    el("div", {}, [
      el("div", { class: "dialog-head" }, [
        el("h2", { id: "result-title" }, title),
        el("button", { class: "button", onclick: () => dialog.close() }, "Close"),
      ]),
      ids.length > 1 && nth.node,
      result
        ? resultParts(result)
        : el("p", {}, "A newer run may have replaced it since the link was made."),
    ]),
  );
  if (!dialog.open) dialog.showModal();
}

function resultParts(result) {
  const run = runs.get(result.run);
  return [
    quiet(`${result.device}, run ${result.run}`),
    result.remarks.length > 0 &&
      el(
        "ul",
        { class: "warnings" },
        result.remarks.map((text) => el("li", {}, text)),
      ),
    result.command && commandPart(result),
    part("Samples", samplesOf(result)),
    Object.keys(result.curves).length > 0 &&
      part("Curves", seriesTable("Curves", "point", result.curves)),
    result.metrics.length > 0 && part("Metrics", metricsTable(result)),
    el("div", { class: "parts" }, [
      part("Case", pairs([...Object.entries(result.axes), ...Object.entries(result.details)])),
      part("Environment", pairs(run.environment)),
    ]),
  ];
}

function commandPart({ command, provenance }) {
  const text = el("pre", {}, command);
  const copy = el("button", { class: "button" }, "Copy");
  copy.onclick = () => {
    getSelection()?.selectAllChildren(text);
    // Where the browser refuses, the text is left selected.
    navigator.clipboard?.writeText(command).then(
      () => (copy.textContent = "Copied"),
      () => {},
    );
  };
  const hint = "Runs store no folders: give a file of your own its path again.";
  const title = provenance === "imported" ? "Imported with" : "To repeat it";
  return part(title, text, el("div", { class: "actions" }, copy, quiet(hint)));
}

function samplesOf({ samples, device }) {
  if (Object.keys(samples).length === 0) return quiet("It has none: it was not timed in rounds.");
  const { colour } = deviceLook(devices.find(({ name }) => name === device));
  const series = [...SAMPLED_TIMES].map(([key, look]) => ({
    ...look,
    colour: key === "time_ms" ? colour : GREY,
    size: 6,
    points: (samples[key] ?? []).map((y, index) => ({
      x: index + 1,
      y: Number.isFinite(y) ? y : null,
    })),
  }));
  const axes = {
    x: { title: "Round", write: String },
    y: { title: "ms", better: "lower", zero: true },
  };
  return [
    samples.time_ms && chart({ title: "Samples", ...axes, series, height: 220, withTable: false }),
    folded("Every sample as a table", () => seriesTable("Samples", "round", samples)),
  ];
}

function seriesTable(title, counter, series) {
  const lists = Object.values(series);
  const columns = [counter, ...Object.keys(series)].map((header) => ({ header, numeric: true }));
  const cell = (value) => ({ value, text: value == null ? "" : precise(value) });
  const rows = Array.from({ length: largest(lists.map((list) => list.length)) }, (_, index) =>
    [index + 1, ...lists.map((list) => list[index])].map(cell),
  );
  return table(title, columns, rows, { firstRows: 12 });
}

function precise(value) {
  return typeof value === "number"
    ? String(Number.isInteger(value) ? value : Number(value.toPrecision(6)))
    : value;
}

function metricsTable({ metrics }) {
  const columns = ["metric", "value", "unit", "better", "source"].map((header) => ({
    header,
    numeric: header === "value",
  }));
  const rows = metrics.map(([name, value, unit, better, source]) => {
    return [
      name,
      { value, text: precise(value) ?? "not measured" },
      unit,
      betterText(better),
      source,
    ];
  });
  return table("Metrics", columns, rows, { firstRows: 8 });
}
