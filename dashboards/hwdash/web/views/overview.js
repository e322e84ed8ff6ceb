// The answer in brief: which device leads, and a card for each.

import { bars } from "hwdash/bars.js";
import { MEASURES, summed } from "hwdash/comparison.js";
import { byPrecision, largest, page, rowsOf, runs, unique } from "hwdash/data.js";
import { el, folded, panel, part, quiet, sideBySide } from "hwdash/dom.js";
import { badge, figure } from "hwdash/figures.js";
import { pickedDevices, pickedVendors } from "hwdash/filters.js";
import { ceilingName, counted, significant, times } from "hwdash/format.js";
import { colourOf, deviceLook, deviceName, GREY, swatch } from "hwdash/looks.js";
import { findingsPanel } from "hwdash/results.js";
import { hrefWith, setState } from "hwdash/state.js";

const TASKS_ON_A_CARD = 3;

export function overviewView() {
  const [picked, vendors] = [pickedDevices(), pickedVendors()];
  const ceilings = [
    ...picked.value.flatMap((device) => rowsOf("ceilings", device)),
    ...vendors.value.flatMap((card) => card.ceilings),
  ];
  // All cards share their scales, so that a longer bar is a higher ceiling.
  const most = (unit) =>
    largest(ceilings.filter((row) => row.unit === unit).map((row) => row.value));
  const cards = [
    ...picked.value.map((device) => deviceCard(device, most, picked.value)),
    ...vendors.value.map((card) => vendorCard(card, most)),
  ];
  const only = picked.value.length === 1 && picked.value[0];
  return {
    controls: [picked.node, vendors.node],
    body: [
      leaders(picked.value),
      cards.length > 0 ? el("div", { class: "cards" }, cards) : panel("No device is picked"),
      only &&
        sideBySide(
          findingsPanel(only.findings.hardware, "Hardware"),
          findingsPanel(only.findings.gemm, "GEMM"),
        ),
    ],
  };
}

function leaders(picked) {
  const byCeiling = (...names) =>
    picked.map((device) => {
      const own = rowsOf("ceilings", device).filter((row) => names.includes(row.name));
      const [best] = own.sort((a, b) => b.value - a.value);
      if (!best) return null;
      const text = `${significant(best.value)} ${best.unit}${best.probe ? " (probe)" : ""}`;
      return { ...best, device, text };
    });
  const byCases = (benchmark) => {
    const rows = page.cases.filter((row) => row.benchmark === benchmark);
    const { cells, count } = summed(rows, picked, MEASURES.get("rate"), picked[0]);
    const onclick = () => setState({ view: "compare", benchmark, precision: null, measure: null });
    return cells.map((cell, index) => ({
      ...cell,
      device: picked[index],
      text: `Over ${counted(count, "like case")}`,
      onclick,
    }));
  };
  const tiles = [
    ["Most memory bandwidth", byCeiling("memory")],
    ["Fastest fp32 GEMM", byCeiling("fp32")],
    ["Fastest 16-bit GEMM", byCeiling("fp16", "bf16")],
    ["Fastest optimizer steps", byCases("optimizer")],
    ["Fastest training steps", byCases("convergence")],
  ].map(([title, entries]) => leaderTile(title, entries, picked.length));
  return tiles.some(Boolean) && el("div", { class: "tiles" }, tiles);
}

function leaderTile(title, entries, devicesPicked) {
  const ranked = entries.filter((entry) => entry?.value).sort((a, b) => b.value - a.value);
  if (ranked.length < 2) return null;
  const [first, second] = ranked;
  const lead = `${times(first.value / second.value)} the next${second.probe ? " (probe)" : ""}`;
  return el("section", { class: "panel tile" }, [
    quiet(title),
    el("strong", {}, deviceName(first.device)),
    quiet(
      figure(
        `${first.text}, ${lead}`,
        unique([...first.results, ...second.results]),
        first.onclick,
      ),
    ),
    ranked.length < devicesPicked && quiet(`Of the ${ranked.length} devices that ran it`),
  ]);
}

function deviceCard(device, most, picked) {
  const { passed, steps } = device.card;
  const ceilings = rowsOf("ceilings", device);
  const newest = runs.get(device.runs.at(-1)).started.slice(0, 10);
  const warnings = warningsOf(device);
  return el("section", { class: "panel card", style: `--colour: ${deviceLook(device).colour}` }, [
    el(
      "h2",
      {},
      swatch(deviceLook(device)),
      device.name,
      warnings.length > 0 && badge(counted(warnings.length, "warning"), "warn"),
    ),
    quiet(
      [
        ...passed.map(([source, count]) => counted(count, `${source} case`)),
        `newest run ${newest}`,
      ].join(", "),
    ),
    passed.length === 0 && el("p", {}, "No case has finished on this device."),
    passed.length > 0 &&
      el("div", { class: "parts" }, [
        part(
          "Recommended",
          recommendations(device, picked.length === 1 ? Infinity : TASKS_ON_A_CARD),
        ),
        part(
          "Ceilings, higher is better",
          ceilings.length > 0 ? ceilingBars(ceilings, most, device) : toMeasure("hardware"),
        ),
        steps &&
          part(
            "Fastest step, lower is better",
            quiet(`${steps.optimizer} on ${steps.shapes}, state in the same dtype`),
            stepBars(steps, picked),
          ),
      ]),
    warnings.length > 0 && el("ul", { class: "warnings", "aria-label": "Warnings" }, warnings),
    folded(counted(device.runs.length, "run"), () =>
      el("div", { class: "stack" }, [
        device.runs.map((id) => quiet(runs.get(id).facts.map((fact) => [fact, el("br")]))),
      ]),
    ),
  ]);
}

function toMeasure(suite, ...reason) {
  return quiet(
    reason.length > 0 ? reason : "Not measured.",
    " Use ",
    el("code", {}, `hwbench run ${suite}`),
  );
}

function recommendations(device, limit) {
  if (device.tasks.length === 0) {
    return toMeasure(
      "convergence",
      "Only training shows which precision is safe, and none has run here.",
    );
  }
  const tasks = [...device.tasks].sort((a, b) => b.decided - a.decided);
  const href = (task) => hrefWith({ view: "convergence", device: device.id, task: task.name });
  return [
    tasks
      .slice(0, limit)
      .map((task) =>
        el("p", { class: "advice" }, [
          el("span", { class: "quiet" }, "To train ", el("a", { href: href(task) }, task.name)),
          el(task.decided ? "strong" : "span", {}, figure(task.headline, task.results)),
        ]),
      ),
    tasks.length > limit &&
      quiet(el("a", { href: href(tasks[limit]) }, counted(tasks.length - limit, "more task"))),
  ];
}

function warningsOf(device) {
  const series = (page.history?.series ?? []).filter((own) => own.device === device.class);
  const regressions = series
    .flatMap((own) => own.changes)
    .filter((own) => own.standing === "new").length;
  const href = hrefWith({ view: "history", class: device.class, series: null });
  return [
    ...device.card.warnings.map(({ text, results: ids }) => el("li", {}, figure(text, ids))),
    ...(regressions
      ? [
          el(
            "li",
            {},
            el("a", { href }, `${counted(regressions, "new regression")} in its history.`),
          ),
        ]
      : []),
  ];
}

// Without a device, the rows are a vendor's.
function ceilingBars(rows, most, device) {
  return bars(
    rows.map((row) => ({
      ...row,
      label: ceilingName(row),
      note: row.probe && "probe",
      text: `${significant(row.value)} ${row.unit}`,
      colour: row.name === "memory" ? GREY : colourOf(row.name),
      most: most(row.unit),
      vendor: !device,
    })),
  );
}

function stepBars({ optimizer, shapes, rows }, picked) {
  const alike = picked
    .map((device) => device.card.steps)
    .filter((own) => own?.optimizer === optimizer && own.shapes === shapes);
  const most = largest(alike.flatMap((own) => own.rows.map((row) => row.ms)));
  return bars(
    byPrecision(rows, (row) => row.dtype).map((row) => ({
      label: [`${row.dtype} ${row.impl}`, row.gain && el("div", { class: "quiet" }, row.gain)],
      value: row.ms,
      most,
      text: `${significant(row.ms)} ms`,
      colour: colourOf(row.dtype),
      results: row.results,
    })),
  );
}

function vendorCard(card, most) {
  return el("section", { class: "panel card vendor" }, [
    el("h2", {}, card.name),
    quiet(
      badge("vendor", "source"),
      ` ${card.architecture}, ${card.tdp_w} W. Published peaks, not measured.`,
    ),
    part("Peaks, higher is better", ceilingBars(card.ceilings, most)),
    folded("Source", () => quiet(card.source)),
  ]);
}
