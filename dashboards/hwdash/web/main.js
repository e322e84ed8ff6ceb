// Show the view that the URL names.

import { discardCharts, drawCharts } from "hwdash/chart.js";
import { devices } from "hwdash/data.js";
import { showDetails } from "hwdash/details.js";
import { el, fill, panel, required } from "hwdash/dom.js";
import { badge } from "hwdash/figures.js";
import { oneDevice } from "hwdash/filters.js";
import { darkMode } from "hwdash/looks.js";
import { hasTables, resultTables } from "hwdash/results.js";
import { hrefWith, onStateChange, state } from "hwdash/state.js";
import { compareView } from "hwdash/views/compare.js";
import { convergenceView } from "hwdash/views/convergence.js";
import { gemmView } from "hwdash/views/gemm.js";
import { hardwareView } from "hwdash/views/hardware.js";
import { historyView } from "hwdash/views/history.js";
import { optimizersView } from "hwdash/views/optimizers.js";
import { overviewView } from "hwdash/views/overview.js";

const VIEWS = [
  { key: "overview", name: "Overview", build: overviewView },
  { key: "compare", name: "Compare devices", build: compareView },
  { key: "optimizers", name: "Optimizers", build: optimizersView },
  { key: "gemm", name: "GEMM", build: gemmView },
  { key: "hardware", name: "Hardware", build: hardwareView },
  { key: "convergence", name: "Convergence", build: convergenceView },
  { key: "other", name: "Other benchmarks", build: otherView },
  { key: "history", name: "History", build: historyView },
].filter(({ key }) => key !== "other" || devices.some(hasTables("other")));

// Users' own benchmarks, and imported ones.
function otherView() {
  const device = oneDevice(hasTables("other"));
  const tables = resultTables(device.value, "other");
  return {
    controls: [device.node],
    body: tables.length > 0 ? tables : [panel("This device ran no other benchmark")],
  };
}

let rendered = "";

function render({ typing = false } = {}) {
  const focused = document.activeElement;
  // Opening a result leaves the view beneath it alone, with its sorting and its focus.
  const beneath = hrefWith({ result: null, nth: null }) + darkMode.matches;
  if (beneath !== rendered) showView(typing);
  rendered = beneath;
  showDetails();
  if (focused && !focused.isConnected) refocus(focused);
  drawCharts();
}

function showView(typing) {
  const current = VIEWS.find(({ key }) => key === state().get("view")) ?? VIEWS[0];
  const link = (view) =>
    el(
      "a",
      {
        href: hrefWith({ view: view.key, result: null, nth: null }),
        name: view.key,
        "aria-current": view === current && "page",
      },
      view.name,
    );
  fill(required("nav"), VIEWS.map(link));
  const { controls, body } = current.build();
  if (!typing) fill(required("#controls"), controls);
  discardCharts(required("#view"));
  fill(required("#view"), body);
}

// The keyboard goes on from the control that took the place of the one it was on.
function refocus(old) {
  const alike = old.name ? [...document.getElementsByName(old.name)] : [];
  const same = alike.find((own) => "value" in own && own.value === old.value) ?? alike[0];
  same?.focus({ preventScroll: true });
}

fill(required("footer"), [
  el(
    "span",
    {},
    "A figure without a label was measured. Choose one for its samples, environment and command.",
  ),
  el("span", {}, badge("emulated", "source"), " a model of a GPU's rounding"),
  el("span", {}, badge("imported", "source"), " timed by another program"),
  el("span", {}, badge("vendor", "source"), " a published peak"),
  el("span", {}, badge("(!)", "warn"), " disturbed, throttled or waiting for the host"),
]);
onStateChange(render);
darkMode.addEventListener("change", () => render());
render();
