// Draw series with plotly. The legend and the table of points are ours, to wrap and take focus.

import { largest, unpacked } from "hwdash/data.js";
import { el, folded, quiet, required } from "hwdash/dom.js";
import { doubtsAbout, marksText, openResults } from "hwdash/figures.js";
import { betterText, significant } from "hwdash/format.js";
import { GREY, swatch } from "hwdash/looks.js";
import { table } from "hwdash/table.js";

/**
 * @typedef {object} Point
 * @property {any} x
 * @property {any} y
 * @property {string} [label]
 * @property {string[]} [results]
 * @property {number} [low] With `high`, its interval. Along a line without markers, it is a band.
 * @property {number} [high]
 * @property {any} [spelled] What is written in place of a `y` that only says where to draw it.
 *
 * @typedef {object} Series
 * @property {string} colour
 * @property {Point[]} points
 * @property {string} [name]
 * @property {string} [shape]
 * @property {number} [size]
 * @property {boolean | string} [line] True, or "thin".
 * @property {string} [dash]
 *
 * @typedef {object} Axis
 * @property {string} [title]
 * @property {string} [better]
 * @property {boolean} [log]
 * @property {number} [base] Of a logarithmic axis.
 * @property {boolean} [zero] Whether it reaches to zero.
 * @property {(value: any) => string} [write] Writes a point's value.
 * @property {(value: number) => string} [tick] Writes a tick of a logarithmic axis.
 * @property {string[]} [names] For an axis of words, where a value is a word's number.
 * @property {object} [layout] Goes to plotly as it is.
 */

document.head.append(el("script", {}, await unpacked("#plotly")));

const FONT = { family: "system-ui, sans-serif", size: 12 };
const ruler = el("canvas").getContext("2d");
ruler.font = `${FONT.size}px ${FONT.family}`;
const undrawn = [];
const plots = new Map();

/**
 * @param {{title: string, x: Axis, y: Axis, series: Series[], height?: number, shapes?: object[],
 *   annotations?: object[], withTable?: boolean}} chart `shapes` and `annotations` are plotly's.
 */
export function chart({
  title,
  x,
  y,
  series: given,
  height = 320,
  shapes = [],
  annotations = [],
  withTable = true,
}) {
  const fits = (value, axis) => value != null && (!axis.log || value > 0);
  const series = given
    .map((own) => ({ ...own, points: own.points.filter((p) => fits(p.x, x) && fits(p.y, y)) }))
    .filter((own) => own.points.length > 0);
  if (series.length === 0) return quiet("No result here has a value that can be drawn.");

  const points = series.flatMap((own) => own.points);
  const plot = plotFor(`${title} ${y.title}`);
  Object.assign(plot, { ariaLabel: title, style: `height: ${height}px` });
  undrawn.push([plot, () => drawPlot(plot, series, points, { x, y, shapes, annotations })]);
  const named = new Map(series.filter((own) => own.name).map((own) => [own.name, own]));
  return el("figure", { class: "chart" }, [
    doubtsAbout(points),
    el(
      "div",
      { class: "legend" },
      [...named].map(([name, own]) => el("span", {}, swatch(own), name)),
    ),
    plot,
    withTable && folded("Points as a table", () => pointsTable(title, series, x, y)),
  ]);
}

// After the next frame and one at a time, so that a filter is answered before they are drawn.
export function drawCharts() {
  const next = () => {
    const [plot, draw] = undrawn.shift() ?? [];
    if (plot?.isConnected) draw();
    required("main").ariaBusy = String(undrawn.length > 0);
    if (undrawn.length > 0) setTimeout(next);
  };
  required("main").ariaBusy = String(undrawn.length > 0);
  if (undrawn.length > 0) requestAnimationFrame(() => setTimeout(next));
}

// A chart keeps its element from one filter to the next, because plotly starts slowly.
function plotFor(name) {
  if (!plots.has(name)) plots.set(name, el("div", { class: "plot", role: "img" }));
  return plots.get(name);
}

// plotly reads a few tags, links among them, in any label.
function plotlyText(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function written(value, axis) {
  return axis.names?.[value] ?? (axis.write ?? significant)(value);
}

function drawPlot(plot, series, points, { x, y, shapes, annotations }) {
  const colour = (name) => getComputedStyle(plot).getPropertyValue(`--${name}`);
  const axis = (own, side) => ({
    gridcolor: colour("line"),
    ...axisLayout(
      own,
      points.map((point) => point[side]),
      side === "x" ? plot.clientWidth * (y.names ? 0.6 : 1) : 600,
    ),
  });
  const layout = {
    xaxis: axis(x, "x"),
    yaxis: axis(y, "y"),
    shapes,
    annotations: annotations.map((note) => ({
      ...note,
      showarrow: false,
      text: plotlyText(note.text),
    })),
    font: { ...FONT, color: colour("quiet") },
    hoverlabel: { bgcolor: colour("panel"), font: { color: colour("ink") }, align: "left" },
    width: plot.clientWidth,
    margin: { l: leftMargin(y.names), r: 20, t: 16, b: 60 },
    paper_bgcolor: colour("panel"),
    plot_bgcolor: colour("panel"),
    hovermode: "closest",
    // Dragging must scroll the page on a phone.
    dragmode: false,
    showlegend: false,
  };
  const traces = [...series.map((own) => trace(own, x, y)), ...series.flatMap(band)];
  const drawing = JSON.stringify([traces, layout]);
  if (drawing !== plot.drawing)
    Plotly.react(plot, traces, layout, { displayModeBar: false, responsive: true });
  plot.drawing = drawing;
  plot.removeAllListeners("plotly_click");
  plot.on("plotly_click", ({ points: [hit] }) => {
    const ids = series[hit.curveNumber].points[hit.pointNumber].results;
    if (ids?.length) openResults(ids);
  });
}

// plotly could fit the margin, but draws the whole chart a second time to do so.
function leftMargin(names) {
  return names ? 32 + largest(names.map((name) => ruler.measureText(name).width)) : 72;
}

function axisLayout(axis, values, room) {
  const title = [axis.title, betterText(axis.better)].filter(Boolean).map(plotlyText);
  const layout = {
    title: { text: title.join(room < 250 ? ",<br>" : ", "), standoff: 8 },
    zeroline: false,
  };
  if (axis.names) {
    const [tickvals, ticktext] = [axis.names.map((_, row) => row), axis.names.map(plotlyText)];
    Object.assign(layout, { tickvals, ticktext, range: [axis.names.length - 0.5, -0.5] });
  } else if (axis.log) {
    Object.assign(layout, logTicks(axis.limits ?? values, axis, room));
  } else {
    Object.assign(layout, { rangemode: axis.zero ? "tozero" : "normal", exponentformat: "e" });
  }
  return { ...layout, fixedrange: true, ...axis.layout };
}

// plotly's own leave a bare 2 and 5 between the powers of ten.
function logTicks(values, axis, room) {
  const logs = values.map(Math.log10);
  const [low, high] = [Math.min(...logs), Math.max(...logs)];
  const margin = Math.max(0.04 * (high - low), 0.2 - (high - low) / 2, 0.05);
  const range = [low - margin, high + margin];
  const base = axis.base ?? 10;
  const multiples =
    base !== 10 || high - low > 2.5 ? [1] : high - low > 0.7 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const [first, last] = range.map((end) => Math.floor(end / Math.log10(base)));
  const every = Array.from({ length: last - first + 1 }, (_, index) => base ** (first + index))
    .flatMap((power) => multiples.map((multiple) => Number((multiple * power).toPrecision(12))))
    .filter((tick) => Math.log10(tick) >= range[0] && Math.log10(tick) <= range[1]);
  const stride = Math.ceil(every.length / Math.max(3, room / 60));
  const anchor = Math.max(0, every.indexOf(1));
  const tickvals = every.filter((_, index) => (index - anchor) % stride === 0);
  const plain = (tick) =>
    tick < 1e-3 ? tick.toExponential() : tick.toLocaleString("en-US", { maximumFractionDigits: 6 });
  return { type: "log", range, tickvals, ticktext: tickvals.map(axis.tick ?? plain), tickangle: 0 };
}

function trace({ name, colour, shape, line, dash, size = 8, points }, x, y) {
  const hover = (point) =>
    [name, point.label, `${x.title}: ${written(point.x, x)}`]
      .concat(
        y.names ? written(point.y, y) : `${y.title}: ${written(point.spelled ?? point.y, y)}`,
        marksText(point.results),
      )
      .filter(Boolean)
      .map(plotlyText)
      .join("<br>");
  const whiskers = shape && {
    array: points.map((p) => (p.high ?? NaN) - (y.names ? p.x : p.y)),
    arrayminus: points.map((p) => (y.names ? p.x : p.y) - (p.low ?? NaN)),
    thickness: 1,
    width: 0,
  };
  return {
    x: points.map((point) => point.x),
    y: points.map((point) => point.y),
    ...(points.some((point) => point.low != null) && { [y.names ? "error_x" : "error_y"]: whiskers }),
    mode: [(line || dash) && "lines", shape && "markers"].filter(Boolean).join("+"),
    line: { color: colour, width: line === "thin" ? 1 : 2, dash },
    marker: { color: colour, symbol: shape, size, opacity: 0.9, line: { color: colour, width: 1 } },
    text: points.map(hover),
    hoverinfo: "text",
  };
}

function band({ colour, shape, points }) {
  if (shape || points.some((point) => point.low == null)) return [];
  const back = [...points].reverse();
  return {
    x: [...points, ...back].map((point) => point.x),
    y: [...points.map((point) => point.high), ...back.map((point) => point.low)],
    mode: "none",
    fill: "toself",
    fillcolor: `${colour}22`,
    hoverinfo: "skip",
  };
}

function pointsTable(title, series, x, y) {
  const column = (axis) => ({
    header: axis.title || "name",
    better: axis.better,
    numeric: !axis.names,
  });
  const cell = (value, axis) => ({ text: written(value, axis), value: axis.names ? null : value });
  const rows = series.flatMap(({ name, points }) =>
    points.map((p) => [
      name,
      p.label,
      cell(p.x, x),
      { ...cell(p.spelled ?? p.y, y), results: p.results },
    ]),
  );
  return table(title, [{ header: "series" }, { header: "point" }, column(x), column(y)], rows);
}

export function guideLine(side, value, colour = GREY) {
  const across = side === "x" ? "y" : "x";
  return {
    type: "line",
    layer: "below",
    line: { color: colour, width: 1, dash: "dash" },
    [`${side}0`]: value,
    [`${side}1`]: value,
    [`${across}ref`]: "paper",
    [`${across}0`]: 0,
    [`${across}1`]: 1,
  };
}
