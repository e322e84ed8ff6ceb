// Draw the charts that the reports describe. `chart_figures.py` does the same for the plots.

import { bars } from "hwdash/bars.js";
import { chart, guideLine } from "hwdash/chart.js";
import { grouped, page, results, unique } from "hwdash/data.js";
import { el, panel, part } from "hwdash/dom.js";
import { badge, doubtsAbout } from "hwdash/figures.js";
import { choice } from "hwdash/filters.js";
import { betterText, binarySize, withPrefix } from "hwdash/format.js";
import { legible } from "hwdash/looks.js";

const TICKS = {
  bytes: { base: 4, write: binarySize, tick: binarySize },
  count: { write: withPrefix, tick: (value) => withPrefix(value).replace(/\.0+(?!\d)/, "") },
  exponent: { tick: (value) => value.toExponential() },
};

/**
 * A panel for each name, with the points whose results the filters keep.
 * @param {(result: any, chart: any) => boolean} keeps
 * @param {(chart: any) => any[]} more Further series of a chart.
 */
export function chartPanels(device, view, keeps = () => true, more = () => []) {
  const charts = page.charts
    .filter((own) => own.position === device.position && own.view === view)
    .map((own) => ({ ...own, series: keptSeries(own, keeps) }))
    .filter((own) => own.series.length > 0);
  const panels = grouped(charts, (own) => own.name).map(([, parts]) => {
    const drawn = parts.map((own) => {
      const content = drawing({ ...own, series: [...own.series, ...more(own)] }, parts.length);
      const source = own.provenance !== "measured" && [" ", badge(own.provenance, "source")];
      return own.part || source ? part([own.part, source], content) : content;
    });
    const [{ title, note }] = parts;
    if (parts.length === 1) return panel(title, note, drawn);
    const wide = panel(title, note, el("div", { class: "cards" }, drawn));
    wide.style.gridColumn = "1 / -1";
    return wide;
  });
  return panels.length > 0 && el("div", { class: "columns" }, panels);
}

function keptSeries(described, keeps) {
  const isKept = (point) => point.results.some((id) => keeps(results.get(id), described));
  return described.series
    .map((own) => ({
      ...own,
      points: own.points.map((point) => ({ results: own.results, ...point })).filter(isKept),
    }))
    .filter((own) => own.points.length > 0);
}

function drawing({ title, part: name, x, y, series: every, has_bars: hasBars }, parts) {
  const offered = unique(every.map((own) => own.on_request).filter(Boolean));
  const added = choice("also", "Also draw", [["", "Nothing"], ...offered.map((own) => [own, own])]);
  const series = every
    .filter((own) => !own.on_request || own.on_request === added.value)
    .map((own) => ({ ...own, colour: legible(own.colour) }));
  if (hasBars) {
    const rows = series.flatMap(({ points, ...own }) =>
      points.map((point) => ({ ...own, ...point, label: point.y, value: point.x })),
    );
    const scale = el("p", { class: "quiet" }, `${x.title}, ${betterText(x.better)}.`);
    return [doubtsAbout(rows), bars(rows, { guide: x.guides[0]?.[0] }), scale];
  }
  const place = (value, axis) => (axis.order.length > 0 ? axis.order.indexOf(value) : value);
  const onPlot = (value, axis) => (axis.log ? Math.log10(value) : place(value, axis));
  const texts = series
    .flatMap((own) => own.points.filter((point) => point.text))
    .map((point) => ({ text: point.text, x: onPlot(point.x, x), y: onPlot(point.y, y), yshift: 14 }));
  const guides = [
    ...x.guides.map(([at, text]) => ({ text, x: onPlot(at, x), y: 1, yref: "paper", xanchor: "left" })),
    ...y.guides.map(([at, text]) => ({ text, y: onPlot(at, y), x: 1, xref: "paper", yshift: 8 })),
  ];
  const drawn = chart({
    title: [title, name].filter(Boolean).join(": "),
    x: axisOf(x),
    y: axisOf(y),
    series: series.map((own) => ({
      ...own,
      shape: own.shape && own.shape + (own.is_open ? "-open" : ""),
      dash: own.dash ?? (own.line === "dashed" ? "dash" : undefined),
      points: own.points.map((point) => ({ ...point, x: place(point.x, x), y: place(point.y, y) })),
    })),
    shapes: Object.entries({ x, y }).flatMap(([side, axis]) =>
      axis.guides.map(([at]) => guideLine(side, at)),
    ),
    annotations: [...texts, ...guides],
    height: y.order.length > 0 ? 100 + 24 * y.order.length : parts > 1 ? 280 : 360,
  });
  return [offered.length > 0 && el("div", { class: "actions" }, added.node), drawn];
}

function axisOf({ title, better, log, limits, ticks, order }) {
  const names = order.length > 0 ? order : undefined;
  const layout = limits && !log ? { range: limits } : {};
  return { title, better, log, names, limits, layout, zero: true, ...TICKS[ticks] };
}
