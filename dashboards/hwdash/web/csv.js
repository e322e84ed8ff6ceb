// Save rows as CSV, by the same rules as `hwbench export`.

import { el } from "hwdash/dom.js";

function csvField(value) {
  // A spreadsheet would run text that looks like a formula.
  const isFormula = typeof value === "string" && /^[ \n]*[=+\-@\t\r]/.test(value);
  const text = `${isFormula ? "'" : ""}${value ?? ""}`;
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export function downloadCsv(title, rows) {
  const text = rows.map((row) => `${row.map(csvField).join(",")}\r\n`).join("");
  // Without the byte order mark, Excel does not read UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  const name = title
    .toLowerCase()
    .replace(/[^a-z0-9]+/g, "-")
    .slice(0, 60)
    .replace(/^-|-$/g, "");
  el("a", { href, download: `hwbench-${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
