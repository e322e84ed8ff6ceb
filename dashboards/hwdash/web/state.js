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

// While someone is `typing`, the controls stay as they are, and Back undoes the whole entry.
export function setState(changes, { typing = false } = {}) {
  history[typing ? "replaceState" : "pushState"](null, "", hrefWith(changes));
  for (const listener of listeners) listener({ typing });
}

// The listener also hears of links that are followed, and of the Back button.
export function onStateChange(listener) {
  listeners.push(listener);
  addEventListener("hashchange", () => listener({ typing: false }));
}
