// Each series over time, with its change points and their commits.

import { chart, guideLine } from "hwdash/chart.js";
import { devices, page } from "hwdash/data.js";
import { el, panel, required, sideBySide } from "hwdash/dom.js";
import { badge } from "hwdash/figures.js";
import { filter, labelled, typedInput } from "hwdash/filters.js";
import { counted, significant } from "hwdash/format.js";
import { deviceLook, deviceName, legible } from "hwdash/looks.js";
import { setState, state } from "hwdash/state.js";
import { columnHint, table } from "hwdash/table.js";

const STANDINGS = {
  new: ["new regression", "bad"],
  old: ["old regression", "warn"],
  acknowledged: ["acknowledged", ""],
  recovered: ["recovered", ""],
  improved: ["improved", "good"],
  peer: ["a peer's", ""],
  control: ["its control moved", ""],
};

const CHANGES_TOLD = 3;
const CROWDED = 80;

export function historyView() {
  if (!page.history?.series.length) {
    const why = page.history
      ? "No case has run twice on like hardware"
      : "This page was written without a history";
    const command = el("code", {}, "hwbench dashboard FOLDER --out page.html");
    return {
      controls: [],
      body: [panel(why, null, el("p", {}, "Keep your runs in one folder, and then use ", command))],
    };
  }
  const every = page.history.series;
  const device = filter(
    "class",
    "Device",
    every.map((own) => own.device),
  );
  const metric = filter(
    "metric",
    "Metric",
    every.map((own) => own.metric),
  );
  const words = (state().get("find") ?? "").toLowerCase().split(/\s+/);
  const kept = every.filter(
    (own) =>
      device.keeps(own.device) &&
      metric.keeps(own.metric) &&
      words.every((word) => own.case.toLowerCase().includes(word)),
  );
  const controls = [
    device.node,
    metric.node,
    labelled("Case contains", typedInput("find", { type: "search" })),
  ];
  if (kept.length === 0) return { controls, body: [panel("The filters leave no series")] };

  const changes = kept.flatMap((series) => series.changes.map((change) => ({ ...change, series })));
  const urgency = (change) => (change.standing === "new" ? 1 : 0);
  changes.sort((a, b) => urgency(b) - urgency(a) || b.run - a.run);
  const shown =
    kept.find((own) => own.key === state().get("series")) ??
    changes[0]?.series ??
    kept.find((own) => own.metric === "median_ms") ??
    kept[0];
  return {
    controls,
    body: [seriesPanel(shown), changesPanel(changes, kept.length), seriesList(kept)],
  };
}

// A series follows a class of hardware, which several of the page's devices may share.
function classOf(series) {
  return devices.find((device) => device.class === series.device);
}

function classCell(series) {
  const device = classOf(series);
  const label = device.name === series.device ? device.label : series.device;
  return { text: series.device, draw: () => deviceName({ ...device, label }) };
}

function standingBadge(standing) {
  const [text, kind] = STANDINGS[standing];
  return badge(text, kind);
}

function sourceBadge({ provenance }) {
  return provenance !== "measured" && badge(provenance, "source");
}

function seriesCell(series) {
  const onclick = () => {
    setState({ series: series.key });
    required("#series").focus();
  };
  const text = series.case + (series.provenance === "measured" ? "" : ` (${series.provenance})`);
  return {
    text,
    draw: () =>
      el("button", { class: "figure", onclick }, el("a", {}, series.case), sourceBadge(series)),
  };
}

function seriesPanel(series) {
  const hint = [
    `${series.device}. `,
    series.at.length < series.count
      ? `${series.at.length} of its ${series.count} runs are drawn`
      : counted(series.count, "run"),
    series.ratios ? `. Changes are judged by the ratio to its control (${series.control}).` : ".",
  ];
  const value = { title: series.unit || series.metric, better: series.better, zero: true };
  const charts = [
    timeline(series, series.values, series.words ? { names: series.words, title: "" } : value),
    series.ratios &&
      timeline(series, series.ratios, { title: series.ratio_unit, better: "lower", zero: true }),
  ];
  const node = panel(
    [`${series.case}: ${series.metric} `, sourceBadge(series)],
    hint,
    series.changes.length > 0 &&
      el("ul", { class: "findings" }, series.changes.slice(-CHANGES_TOLD).map(changeInWords)),
    sideBySide(...charts),
  );
  return Object.assign(node, { id: "series", tabIndex: -1 });
}

function changeDate(change) {
  return page.history.runs[change.run][1].slice(0, 10);
}

function changeInWords(change) {
  const text = `${changeDate(change)}, ${change.commits}: from ${change.before} to ${change.after}.`;
  const whose = change.standing === "control" ? " The control:" : "";
  const size =
    change.change && `${whose} ${change.change}${change.interval && ` (${change.interval})`}.`;
  return el(
    "li",
    {},
    standingBadge(change.standing),
    " ",
    text,
    size,
    change.note && ` ${change.note}`,
  );
}

function timeline(series, values, y) {
  const { runs: all } = page.history;
  const points = series.at.map((position, index) => {
    const [id, started, commit] = all[position];
    const isNewest = index === series.at.length - 1;
    return {
      x: started,
      y: values[index],
      label: `${commit}, run ${id}`,
      results: isNewest ? series.results : [],
    };
  });
  const finite = points.filter((point) => Number.isFinite(point.y));
  const top = finite.length > 0 ? Math.max(...finite.map((point) => point.y)) : 0;
  const broken = points
    .filter((point) => !finite.includes(point))
    .map((point) => ({ ...point, y: top, spelled: point.y }));
  const changed = (change) => ({
    ...points[series.at.indexOf(change.run)],
    label: `${STANDINGS[change.standing][0]} ${change.change}, ${change.commits}`,
  });
  const ink = legible("#000000");
  return chart({
    title: `History of ${series.metric}`,
    x: {
      title: "Date, UTC",
      write: (time) => time.slice(0, 16).replace("T", " "),
      layout: { type: "date", title: "" },
    },
    y,
    series: [
      {
        ...deviceLook(classOf(series)),
        name: "a run's result",
        line: "thin",
        size: finite.length > CROWDED ? 3 : 6,
        points: finite,
      },
      {
        name: "not finite, drawn at the top",
        colour: "#D55E00",
        shape: "x",
        size: 11,
        points: broken,
      },
      {
        name: "(!) disturbed by other work",
        colour: "#E69F00",
        shape: "triangle-up-open",
        size: 12,
        points: series.disturbed
          .map((index) => points[index])
          .filter((point) => finite.includes(point)),
      },
      {
        name: "change point",
        colour: ink,
        shape: "circle-open",
        size: 13,
        points: series.changes.map(changed).filter((point) => Number.isFinite(point.y)),
      },
    ],
    shapes: series.changes.map((change) => guideLine("x", all[change.run][1])),
    height: 280,
  });
}

function changesPanel(changes, seriesCount) {
  const regressions = changes.filter((change) => change.standing === "new").length;
  const title = `${regressions ? counted(regressions, "new regression") : "No new regression"} in ${seriesCount.toLocaleString("en-US")} series`;
  if (changes.length === 0) return panel(title, "No change point was found.");
  const columns = [
    "standing",
    "case",
    "metric",
    "change",
    "first run",
    "commits",
    "device",
    "before",
    "after",
    "interval",
    "id",
    "note",
  ].map((header) => ({
    header,
    numeric: header === "change",
    unit: header === "change" && "%",
    wrap: header === "case",
  }));
  const rows = changes.map(({ series, standing, ...change }) => [
    { text: STANDINGS[standing][0], draw: () => standingBadge(standing) },
    seriesCell(series),
    series.metric,
    { text: `${change.change} ${change.verdict}`, value: change.percent },
    changeDate(change),
    change.commits,
    classCell(series),
    change.before,
    change.after,
    change.interval,
    series.id,
    change.note,
  ]);
  const hint = "Where a case has a control, its change is that of the ratio to it.";
  return panel(title, hint, table("Change points", columns, rows, { firstRows: 10 }));
}

function seriesList(kept) {
  const columns = [
    { header: "case", wrap: true },
    { header: "metric" },
    { header: "device" },
    { header: "newest", numeric: true },
    { header: "unit" },
    { header: "runs", numeric: true },
    { header: "change points", numeric: true },
  ];
  const rows = kept.map((series) => {
    const newest = series.values.at(-1);
    const doubt =
      series.results.length === 0 && series.disturbed.includes(series.values.length - 1)
        ? "(!) "
        : "";
    return [
      seriesCell(series),
      series.metric,
      classCell(series),
      {
        text: series.words?.[newest] ?? doubt + significant(newest),
        value: series.words || doubt ? null : newest,
        results: series.results,
      },
      series.words ? "" : columnHint(series),
      { text: String(series.count), value: series.count },
      { text: String(series.changes.length), value: series.changes.length },
    ];
  });
  return panel(
    "Every series",
    "Choose a case to draw it above. A case that has run once has no series yet.",
    table("Series", columns, rows, { firstRows: 15 }),
  );
}
