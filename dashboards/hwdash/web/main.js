// Show the view that the URL names.

import { drawCharts } from "hwdash/chart.js";
import { chartPanels } from "hwdash/charts.js";
import { devices } from "hwdash/data.js";
import { showDetails } from "hwdash/details.js";
import { el, fill, panel, refill, required } from "hwdash/dom.js";
import { badge } from "hwdash/figures.js";
import { oneDevice, search } from "hwdash/filters.js";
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

// A view of one kind of result is left out where no device has any.
const VIEWS = [
  { key: "overview", name: "Answer", build: overviewView, always: true },
  { key: "compare", name: "Compare devices", build: compareView, always: true },
  { key: "optimizers", name: "Optimizers", build: optimizersView },
  { key: "gemm", name: "GEMM", build: gemmView },
  { key: "hardware", name: "Hardware", build: hardwareView },
  { key: "convergence", name: "Training", build: convergenceView },
  { key: "other", name: "Other benchmarks", build: otherView },
  { key: "history", name: "History", build: historyView, always: true },
].filter(({ key, always }) => always || devices.some(hasTables(key)));

// Users' own benchmarks, and imported ones.
function otherView() {
  const [device, words] = [oneDevice(hasTables("other")), search()];
  const keeps = (result) => words.keeps(result.title);
  const body = hasTables("other")(device.value)
    ? [chartPanels(device.value, "other", keeps), resultTables(device.value, "other", keeps)]
    : panel("This device ran no other benchmark");
  return { controls: [device.node, words.node], body };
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
  refill(required("#view"), body);
}

// The keyboard goes on from the control that took the place of the one it was on.
function refocus(old) {
  const alike = old.name ? [...document.getElementsByName(old.name)] : [];
  const same = alike.find((own) => "value" in own && own.value === old.value) ?? alike[0];
  same?.focus({ preventScroll: true });
  if (same instanceof HTMLInputElement && old.selectionStart != null)
    same.setSelectionRange(old.selectionStart, old.selectionEnd);
}

fill(required("footer"), [
  el(
    "span",
    {},
    "A figure without a label was measured. Choose one for its samples, environment and command.",
  ),
  el("span", {}, "The arrow keys move within a table or a list."),
  el("span", {}, badge("emulated", "source"), " a model of a GPU's rounding"),
  el("span", {}, badge("imported", "source"), " published, or timed by another program"),
  el("span", {}, badge("vendor", "source"), " a published peak"),
  el("span", {}, badge("from DATE", "source"), " a later run left this case out"),
  el("span", {}, badge("(!)", "warn"), " disturbed, throttled or waiting for the host"),
]);
required("#skip").onclick = () => required("#view").focus();
onStateChange(render);
darkMode.addEventListener("change", () => render());
render();
