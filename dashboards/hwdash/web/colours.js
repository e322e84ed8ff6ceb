// A device, a precision or a kernel has one colour and one shape, wherever it is drawn.

const darkMode = matchMedia("(prefers-color-scheme: dark)");
const namedColours = new Map(page.palette.named);
const GREY = "#888888";

// By plotly's names, as paths in a square of 10.
const SHAPES = new Map([
  ["circle", "M0 5a5 5 0 1 0 10 0a5 5 0 1 0-10 0"],
  ["square", "M.5.5h9v9h-9z"],
  ["diamond", "M5-.5 10.5 5 5 10.5-.5 5z"],
  ["triangle-up", "M5 0 10 9H0z"],
  ["triangle-down", "M5 10 10 1H0z"],
  ["cross", "M3.5 0h3v3.5H10v3H6.5V10h-3V6.5H0v-3h3.5z"],
  ["x", "M2 0 5 3 8 0 10 2 7 5 10 8 8 10 5 7 2 10 0 8 3 5 0 2z"],
  ["hourglass", "M0 0h10L0 10h10z"],
]);

// Once each has had its turn, they come again as outlines.
function nthShape(index) {
  const isOutline = Math.floor(index / SHAPES.size) % 2 === 1;
  return [...SHAPES.keys()][index % SHAPES.size] + (isOutline ? "-open" : "");
}

// The darkest colours would vanish on a dark page, so there they are mixed with white.
function legible(colour) {
  const channels = [1, 3, 5].map((start) => parseInt(colour.slice(start, start + 2), 16));
  const brightness = 0.3 * channels[0] + 0.59 * channels[1] + 0.11 * channels[2];
  if (!darkMode.matches || brightness > 80) return colour;
  const share = brightness === 0 ? 0.85 : 0.42;
  const mixed = channels.map((channel) => Math.round(channel + share * (255 - channel)));
  return `#${mixed.map((channel) => channel.toString(16).padStart(2, "0")).join("")}`;
}

function colourOf(name) {
  return legible(namedColours.get(name) ?? page.palette.other);
}

const kernels = unique((page.frames.steps ?? []).map((row) => row.impl));

function kernelLook(impl) {
  return { colour: colourOf(impl), shape: nthShape(Math.max(0, kernels.indexOf(impl))) };
}

function deviceLook({ position }) {
  const colours = page.palette.devices;
  return { colour: legible(colours[position % colours.length]), shape: nthShape(position) };
}

// `shape` may end in "-open". Without one, it is a piece of line.
function swatch({ colour, shape, dash }) {
  const outline = shape && SHAPES.get(shape.replace("-open", ""));
  const path = el("path", {
    d: outline ?? "M0 5h22",
    fill: shape && !shape.endsWith("-open") ? colour : "none",
    stroke: colour,
    "stroke-width": shape ? 1.2 : 2.5,
    "stroke-dasharray": !shape && dash ? "4 3" : null,
  });
  const viewBox = `0 0 ${shape ? 10 : 22} 10`;
  return el("svg", { class: "swatch", viewBox, "aria-hidden": "true" }, path);
}

function deviceName(device) {
  return el("span", { title: device.name }, swatch(deviceLook(device)), device.label);
}
