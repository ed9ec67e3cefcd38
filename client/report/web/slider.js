
// The threshold. Every count is packed as a list with one entry for each of the slider's stops.

// Rounds a tie to the even digit, as Python does in the page's first figures and in the terminal.
function fixed(value, digits) {
  const exact = value.toFixed(digits + 30);
  return /[02468]\.?50{29}$/.test(exact) ? exact.slice(0, -30).replace(/\.$/, "") : value.toFixed(digits);
}

const percent = (count, whole, digits) => (whole ? `${fixed((count / whole) * 100, digits)}%` : "-");

function showRates(at) {
  const [right, wrong] = [at(counts.right), at(counts.false)];
  const shares = { precision: [right, right + wrong], recall: [right, counts.objects], F1: [2 * right, right + wrong + counts.objects] };
  for (const cell of document.querySelectorAll("[data-rate]")) {
    const share = shares[cell.dataset.rate];
    cell.textContent = share ? percent(...share, 1) : fixed(wrong / counts.images, 2);
  }
  const cursor = byId("cursor");
  const { width, height } = cursor.dataset;
  cursor.setAttribute("transform", `translate(${width * slider.value})`);
  for (const dot of cursor.querySelectorAll("circle")) {
    const [count, whole] = shares[dot.dataset.curve];
    dot.setAttribute("visibility", whole ? "visible" : "hidden");
    if (whole) dot.setAttribute("cy", height * (1 - count / whole));
  }
}

function showKinds(at) {
  for (const cell of document.querySelectorAll("[data-count]")) cell.textContent = grouped(at(counts.kinds[cell.dataset.count]));
}

function showConfusions(at) {
  const pairs = counts.confusions.map(([labelled, detected, totals], index) => ({ labelled, detected, count: at(totals), index }));
  const frequent = pairs.filter(({ count }) => count).sort((one, other) => other.count - one.count);
  const rows = frequent.slice(0, counts.confusionsShown).map(({ labelled, detected, count, index }) => {
    const button = element("button", { className: "count", disabled: !crops }, labelled);
    button.dataset.confusion = index;
    return element("tr", {}, element("td", {}, button), element("td", {}, detected), element("td", { className: "number" }, grouped(count)));
  });
  const none = element("tr", {}, element("td", { colSpan: 3, className: "note" }, "None at this threshold"));
  byId("confusions").tBodies[0].replaceChildren(...(rows.length ? rows : [none]));
}

function showMatrix(at) {
  for (const button of byId("matrix").querySelectorAll("button")) {
    const [row, column] = button.dataset.cell.split(" ");
    const count = at(counts.matrix[row][column]);
    const whole = counts.matrix[row].reduce((sum, totals) => sum + at(totals), 0);
    button.textContent = grouped(count);
    button.classList.toggle("none", !count);
    button.parentElement.style.setProperty("--share", count && count / whole);
  }
}

function showClassCounts(at) {
  for (const row of classRows()) {
    const own = counts.classes[row.dataset.class];
    const [right, wrong] = [at(own.right), at(own.false)];
    [percent(right, right + wrong, 0), percent(right, own.objects, 0), wrong].forEach((text, index) => {
      row.cells[4 + index].textContent = text;
    });
  }
  sortClasses();
}

function moveTo(index) {
  slider.value = packed.levels[clamp(index, 0, packed.levels.length - 1)];
  slider.ariaValueText = document.querySelector("#threshold output").value = thresholdText();
  const stop = level();
  const at = (totals) => totals[stop] ?? 0;
  if (counts) for (const show of [showRates, showKinds, showConfusions, showMatrix, showClassCounts]) show(at);
  galleries.cases?.redraw();
  crops?.redraw();
}

if (slider) {
  slider.addEventListener("input", () => moveTo(level()));
  slider.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 }[event.key];
    if (!step || event.altKey) return;
    event.preventDefault();
    moveTo(level() + step);
  });
  byId("reset").onclick = () => moveTo(packed.levels.indexOf(Number(slider.defaultValue)));
  byId("reset").onclick();
}

if (counts) {
  const cells = [...byId("matrix").querySelectorAll("button")];
  const across = byId("matrix").tBodies[0].rows.length;
  moveByArrows(byId("matrix"), () => cells, { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across });
  setTabStop(cells);
}
