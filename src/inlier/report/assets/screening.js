// Alarms and misses per 1,000 rows at the entered prevalence. Mirrors inlier.evaluation.screening.

/** Round exact ties to even, as Python does. */
const formatOneDecimal = (value) => (value % 1 === 0.25 ? value - 0.05 : value).toFixed(1);

function formatPercent(fraction) {
  if (Number.isNaN(fraction)) return "n/a";
  return `${fraction >= 1e-5 && fraction < 0.001 ? Number((100 * fraction).toPrecision(2)) : formatOneDecimal(100 * fraction)}%`;
}

const twoDigitFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 2, roundingMode: "halfEven" });

/** Mirrors format_per_1000 in inlier.evaluation.summaries. */
function formatPer1000(count) {
  if (Number.isNaN(count)) return "n/a";
  return count >= 1 ? formatOneDecimal(count) : twoDigitFormat.format(count);
}

/** Return the input's percentage as a fraction in (0, 1), or NaN if it is invalid. */
function parsePrevalence(input) {
  const prevalence = Number((input.valueAsNumber / 100).toPrecision(12));
  return prevalence > 0 && prevalence < 1 ? prevalence : NaN;
}

function setText(selector, text, root) {
  for (const node of queryAll(selector, root)) node.textContent = text;
}

function connectScreening() {
  for (const section of queryAll(".screening")) {
    const [recalls, falseAlarmRates] = JSON.parse(section.dataset.rates);
    const input = section.querySelector("input");
    const summary = document.querySelector(`header [data-tab="${section.closest(".panel").dataset.tab}"]`);
    state.prevalence ??= parsePrevalence(input);
    input.addEventListener("input", () => {
      for (const note of queryAll(".prevalence-source")) note.hidden = true;
      for (const other of queryAll(".screening input")) if (other !== input) other.value = input.value;
      updateState({ prevalence: parsePrevalence(input) });
    });
    renderCallbacks.push(() => {
      const positives = 1000 * state.prevalence;
      const truePositives = positives * recalls[state.stop];
      const falsePositives = 1000 * (1 - state.prevalence) * falseAlarmRates[state.stop];
      const precision = formatPercent(truePositives / (truePositives + falsePositives));
      const metrics = [...[truePositives + falsePositives, falsePositives, positives - truePositives].map(formatPer1000), precision];
      queryAll("dd", section).forEach((node, index) => (node.textContent = metrics[index]));
      setText(".precision", precision, summary);
    });
  }
  renderCallbacks.push(() => {
    const isValid = !Number.isNaN(state.prevalence);
    for (const node of queryAll(".validation-error")) node.hidden = isValid;
    for (const node of queryAll(".needs-prevalence")) node.hidden = !isValid;
    setText(".prevalence", state.prevalence);
    setText(".prevalence-percent", Number((100 * state.prevalence).toPrecision(10)));
  });
}
