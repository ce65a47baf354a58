// Sortable, filterable tables that depend on the slider. Rows are paginated to keep long tables responsive.

const ALERT_VERDICTS = new Set(["Rejected", "Flagged", "False alarm", "Missed", "Masked"]);
const PAGE_SIZE = 500;
const collator = new Intl.Collator(undefined, { numeric: true });
const removeCommas = (text) => text.replaceAll(",", "");
const formatCount = (count) => count.toLocaleString("en");

/** Return the rows that are visible at the selected stop and match `filter`, sorted with NaN last. */
function selectRows(table, { filter, column, direction }) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = table.rows
    .map((cells, index) => ({ index, cells: cells.map(getCurrentText) }))
    .filter(({ index }) => !table.row_visibility || getCurrentText(table.row_visibility[index]))
    .filter(({ cells }) => words.every((word) => cells.some((cell) => cell.toLowerCase().includes(word))));
  if (column === null) return rows;
  if (table.column_types[column] !== "r") {
    return rows.sort((left, right) => direction * collator.compare(left.cells[column], right.cells[column]));
  }
  for (const row of rows) row.key = direction * parseFloat(removeCommas(row.cells[column]));
  return rows.sort((left, right) => Number.isNaN(left.key) - Number.isNaN(right.key) || left.key - right.key || 0);
}

function createRowElement(table, { index, cells }) {
  const row = document.createElement("tr");
  cells.forEach((text, column) => {
    const cell = row.insertCell();
    cell.className = table.column_types[column];
    cell.classList.toggle("correct", table.has_diagonal && column === index + 1);
    cell.dataset.column = table.header[column];
    const container = table.column_types[column] === "v" ? cell.appendChild(document.createElement("span")) : cell;
    if (container !== cell && ALERT_VERDICTS.has(text)) container.className = "alert";
    container.textContent = table.column_types[column] === "r" ? text.replace("± ", "±\u00a0") : text;
  });
  return row;
}

function connectTable(card) {
  const table = JSON.parse(card.dataset.table);
  const view = { filter: "", column: table.sort_column, direction: -1, extraRowCount: 0 };
  const headings = queryAll("th", card);
  const moreButton = card.querySelector(".more");

  function render(changes = {}) {
    Object.assign(view, changes);
    if (card.closest("[hidden]")) return;
    const rows = selectRows(table, view);
    const rowLimit = Number(getCurrentText(table.initial_row_count)) + view.extraRowCount;
    card.querySelector("tbody").replaceChildren(...rows.slice(0, rowLimit).map((row) => createRowElement(table, row)));
    headings.forEach((heading, column) => {
      heading.ariaSort = column !== view.column ? null : view.direction > 0 ? "ascending" : "descending";
    });
    moreButton.hidden = rows.length <= rowLimit;
    const pagingText = `Showing ${formatCount(rowLimit)} of ${formatCount(rows.length)} rows.`;
    card.querySelector(".paging span").textContent = !rows.length ? "No rows." : moreButton.hidden ? "" : pagingText;
  }

  headings.forEach((heading, column) => {
    const firstDirection = table.column_types[column] === "r" ? -1 : 1;
    heading.firstChild.addEventListener("click", () =>
      render({ column, direction: column === view.column ? -view.direction : firstDirection }),
    );
  });
  card.querySelector("input")?.addEventListener("input", (event) => render({ filter: event.target.value }));
  moreButton.addEventListener("click", () => render({ extraRowCount: view.extraRowCount + PAGE_SIZE }));
  card.querySelector(".save").addEventListener("click", () => {
    const records = buildCsvRecords(table, selectRows(table, view), JSON.parse(card.dataset.csvColumns));
    saveCsv(table.title.toLowerCase().replaceAll(" ", "-"), records);
  });
  const scroller = card.querySelector(".scroll");
  const observer = new ResizeObserver(() => {
    // Toggling the hint changes no width, so this cannot loop.
    card.querySelector(".scroll-hint").hidden = scroller.scrollWidth <= scroller.clientWidth;
  });
  observer.observe(scroller);
  observer.observe(scroller.firstElementChild);
  renderCallbacks.push(render);
}
