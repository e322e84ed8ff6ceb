// How numbers and names are written.

// Three significant digits, or all the whole ones. The run format spells NaN and infinity as text.
export function significant(value) {
  if (value == null) return "n/a";
  if (typeof value !== "number" || value === 0 || !Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e9) return value.toExponential(2);
  return size >= 100 ? Math.round(value).toLocaleString("en-US") : value.toPrecision(3);
}

export function times(value) {
  return `${significant(value)}×`;
}

export function percent(value) {
  return value > 0 && value < 1 ? "<1%" : `${Math.round(value)}%`;
}

export function withPrefix(value, unit = "") {
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), 6);
  return `${significant(value / 1000 ** power)} ${" kMGTPE"[power].trim()}${unit}`.trim();
}

export function binarySize(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log2(bytes) / 10), 1), 3);
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${"KMG"[power - 1]}iB`;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
}

export function ceilingName({ name }) {
  return name === "memory" ? "Memory" : `${name} GEMM`;
}

export function betterText(better) {
  return ["higher", "lower"].includes(better) ? `${better} is better` : "";
}
