// CSV export. As in inlier's other CSV output, a cell that would be parsed as a formula gets a leading apostrophe.

const FORMULA = /^(\s*[=+\-@＝＋－＠]|[\t\r])/;
const SIGNED_NUMBER = /^\s*[+-][0-9., ]*([eE][+-]?[0-9]+)?%?\s*$/;

/** Parse "1,200", "10.6% ± 5.2%" or "n/a" into [mean, standard deviation]. Percentages become fractions. */
function parseMetric(text) {
  const [mean, deviation = ""] = removeCommas(text).split(" ± ");
  return [mean, deviation].map((part) => parseFloat(part.replace("%", "e-2")));
}

/** Build the header and records for `rows`: the table's columns, then those of `csvColumns` that it lacks. */
function buildCsvRecords(table, rows, csvColumns) {
  const columns = [];
  const addColumn = (name, type, texts) => {
    if (type !== "r") return columns.push([name, ...texts]);
    const metrics = texts.map(parseMetric);
    columns.push([name, ...metrics.map(([mean]) => mean)]);
    if (texts.some((text) => text.includes("±"))) {
      columns.push([`${name} SD`, ...metrics.map(([, deviation]) => deviation)]);
    }
  };
  table.header.forEach((name, index) => addColumn(name, table.column_types[index], rows.map((row) => row.cells[index])));
  for (const [name, [type]] of Object.entries(csvColumns[0])) {
    if (table.header.includes(name) && !table.has_diagonal) continue; // a matrix's header holds class names
    addColumn(name, type, rows.map((row) => getCurrentText((csvColumns[row.index] ?? csvColumns[0])[name][1])));
  }
  return columns[0].map((_, index) => columns.map((column) => column[index]));
}

function formatCsvCell(text) {
  if (typeof text === "number") return Number.isNaN(text) ? "" : String(text);
  const escaped = FORMULA.test(text) && !SIGNED_NUMBER.test(text) ? `'${text}` : text;
  return `"${escaped.replaceAll('"', '""')}"`;
}

function saveCsv(name, records) {
  const text = records.map((cells) => `${cells.map(formatCsvCell).join(",")}\r\n`).join("");
  const link = document.createElement("a");
  // Excel detects UTF-8 only by the byte order mark.
  link.href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  link.download = `${name}.csv`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
