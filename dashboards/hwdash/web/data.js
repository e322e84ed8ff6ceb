// The prepared tables, and ways to pick from them.

import { required } from "hwdash/dom.js";

export const page = JSON.parse(required("#data").textContent);
export const results = new Map(Object.entries(page.results));
export const runs = new Map(Object.entries(page.runs));

export const devices = page.devices.map((device, position) => ({
  ...device,
  position,
  label: device.short_name,
}));

export function rowsOf(frame, device) {
  return (page.frames[frame] ?? []).filter((row) => row.position === device.position);
}

export function unique(values) {
  return [...new Set(values)];
}

export function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return [...groups];
}

// From the widest to the narrowest, whatever order they ran in.
export function byPrecision(rows, precisionOf) {
  const order = page.palette.named.map(([name]) => name);
  return [...rows].sort((a, b) => order.indexOf(precisionOf(a)) - order.indexOf(precisionOf(b)));
}

export function largest(values) {
  return values.reduce((most, value) => (value > most ? value : most), 0);
}
