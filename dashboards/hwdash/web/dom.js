// Build elements. A string only ever becomes a text node, so nothing in a run can be markup.

export function el(tag, attributes = {}, ...children) {
  const isDrawing = ["svg", "path"].includes(tag);
  const node = isDrawing
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  return fill(node, children);
}

// The element that the page is known to have.
export function required(selector) {
  const found = document.querySelector(selector);
  if (!(found instanceof HTMLElement)) throw new Error(`The page has no ${selector}`);
  return found;
}

// Leaves out what a false condition gave.
export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return node;
}

export function quiet(...children) {
  return el("p", { class: "quiet" }, children);
}

export function panel(title, hint, ...children) {
  return el("section", { class: "panel" }, el("h2", {}, title), hint && quiet(hint), children);
}

export function part(title, ...children) {
  return el("section", { class: "stack" }, el("h3", {}, title), children);
}

export function sideBySide(...panels) {
  return panels.some(Boolean) && el("div", { class: "columns" }, panels);
}

export function notMeasured(what, suite) {
  return panel(what, null, el("p", {}, "To measure it: ", el("code", {}, `hwbench run ${suite}`)));
}

// Its content is only built when it is first opened.
export function folded(summary, build) {
  const node = el("details", {}, el("summary", {}, summary));
  node.addEventListener("toggle", () => node.append(build()), { once: true });
  return node;
}
