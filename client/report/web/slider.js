
// The threshold: every count on the page is a sum over a histogram of scores, from the slider's level up.

const counts = byId("counts") && JSON.parse(byId("counts").textContent);
const kept = (histogram) => histogram.slice(level()).reduce((sum, count) => sum + count, 0);
const percent = (count, whole, digits) => (whole ? `${((100 * count) / whole).toFixed(digits)}%` : "-");

function showCounts() {
  const [right, wrong] = [kept(counts.right), kept(counts.false)];
  const rates = {
    precision: percent(right, right + wrong, 1),
    recall: percent(right, counts.objects, 1),
    F1: percent(2 * right, right + wrong + counts.objects, 1),
    "false boxes an image": (wrong / counts.images).toFixed(2),
  };
  for (const cell of document.querySelectorAll("[data-rate]")) cell.textContent = rates[cell.dataset.rate];
  for (const cell of document.querySelectorAll("[data-count]")) {
    const kind = cell.dataset.count;
    cell.textContent = kind === "missed" ? counts.objects - right : kept(counts.kinds[kind]);
  }
  byId("cursor").setAttribute("transform", `translate(${3 * level()})`);
}

function showConfusions() {
  const pairs = counts.confusions.map(([labelled, detected, scores]) => [labelled, detected, kept(scores)]);
  const frequent = pairs.filter((pair) => pair[2]).sort((one, other) => other[2] - one[2]);
  const cell = (text, index) => element("td", { className: index === 2 ? "number" : "" }, String(text));
  const rows = frequent.slice(0, counts.confusionsShown).map((pair) => element("tr", {}, ...pair.map(cell)));
  const none = element("tr", {}, element("td", { colSpan: 3, className: "note" }, "None at this threshold"));
  byId("confusions").tBodies[0].replaceChildren(...(rows.length ? rows : [none]));
}

function showClassCounts() {
  for (const row of classRows()) {
    const own = counts.classes[row.dataset.class];
    const [right, wrong] = [kept(own.right), kept(own.false)];
    [percent(right, right + wrong, 0), percent(right, own.objects, 0), wrong].forEach((text, index) => {
      row.cells[4 + index].textContent = text;
    });
  }
  sortClasses();
}

function showThreshold() {
  document.querySelector("#threshold output").value = (level() / 100).toFixed(2);
  if (counts) for (const show of [showCounts, showConfusions, showClassCounts]) show();
  galleries.cases?.redraw();
}

if (slider) {
  slider.addEventListener("input", showThreshold);
  showThreshold();
}
