// Every choice lives in the URL's fragment, so that a link shows what its sender saw.

const listeners = [];

export function state() {
  return new URLSearchParams(location.hash.slice(1));
}

// A list gives a name several values, and null removes it.
export function hrefWith(changes) {
  const next = state();
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value ?? []].flat()) next.append(name, each);
  }
  return `#${next}`;
}

// Changes of one `gesture`, such as typing in a field, are a single step for the Back button.
/** @param {string | null} gesture */
export function setState(changes, gesture = null) {
  const goesOn = gesture !== null && history.state === gesture;
  history[goesOn ? "replaceState" : "pushState"](gesture, "", hrefWith(changes));
  for (const listener of listeners) listener({ typing: gesture?.startsWith("typing") });
}

// Leaves no step behind that the Back button could return to.
export function endGesture(gesture, changes) {
  if (history.state === gesture) return history.back();
  history.replaceState(null, "", hrefWith(changes));
}

// The listener also hears of links that are followed, and of the Back button.
export function onStateChange(listener) {
  listeners.push(listener);
  addEventListener("hashchange", () => listener({ typing: false }));
}
