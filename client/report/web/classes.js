
// The table of classes: sorting, finding, and choosing one for the gallery.

const classTable = byId("classes");
const classRows = () => [...(classTable?.tBodies[0].rows ?? [])];
const classButtons = () => classRows().filter((row) => !row.hidden).map((row) => row.querySelector("button"));
const classGalleries = Object.values(galleries).filter(({ section }) => section.closest(".explorer"));

// Laying out a thousand rows takes a second, so a long table shows only its top until it is used.
const unfold = (box) => box.classList.add("whole");
for (const box of document.querySelectorAll(".scrolling")) {
  for (const event of ["scroll", "focusin"]) box.addEventListener(event, () => unfold(box), { once: true });
}

function sortClasses() {
  const header = classTable?.querySelector("[aria-sort]");
  if (!header) return;
  const sign = header.ariaSort === "ascending" ? 1 : -1;
  const keyed = classRows().map((row) => {
    const text = row.cells[header.cellIndex].textContent;
    return { row, text, value: Number.parseFloat(text) };
  });
  const names = new Intl.Collator(undefined, { numeric: true });
  const byName = (one, other) => sign * names.compare(one.text, other.text);
  // A dash, which stands for no value, comes last either way.
  const byValue = (one, other) => Number.isNaN(one.value) - Number.isNaN(other.value) || sign * (one.value - other.value) || 0;
  keyed.sort(header.cellIndex ? byValue : byName);
  if (keyed.some(({ row }, index) => row.sectionRowIndex !== index)) {
    classTable.tBodies[0].replaceChildren(...keyed.map(({ row }) => row));
  }
  keepTabStop();
}

// The table is one stop for the Tab key, however long it is.
function keepTabStop(wanted) {
  const rows = classRows();
  const usable = rows.filter((row) => !row.hidden);
  const stop = wanted ?? usable.find((row) => row.classList.contains("chosen")) ?? usable[0];
  for (const row of rows) row.querySelector("button").tabIndex = row === stop ? 0 : -1;
}

function chooseClass(chosen) {
  for (const row of classRows()) {
    row.classList.toggle("chosen", row === chosen);
    row.querySelector("button").ariaPressed = String(row === chosen);
  }
  keepTabStop(chosen);
  const choice = chosen && { id: chosen.dataset.class, name: chosen.querySelector("button").textContent };
  for (const gallery of classGalleries) gallery.choose(choice);
  // Of a comparison's two galleries, the first may have no picture of this class.
  const first = classGalleries.find((gallery) => gallery.shown.length) ?? classGalleries[0];
  if (chosen && first) bringIntoView(first.section);
}

if (classTable) {
  classTable.tHead.addEventListener("click", (event) => {
    const header = event.target.closest("th");
    if (!header) return;
    const order = header.ariaSort === "ascending" ? "descending" : "ascending";
    classTable.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    header.ariaSort = order;
    sortClasses();
    classTable.parentElement.scrollTop = 0;
  });
  classTable.tBodies[0].addEventListener("click", (event) => {
    const row = event.target.closest("tr");
    if (row) chooseClass(row.classList.contains("chosen") ? null : row);
  });
  moveByArrows(classTable, classButtons);
  byId("find").addEventListener("input", (event) => {
    unfold(classTable.parentElement);
    const wanted = event.target.value.trim().toLowerCase();
    for (const row of classRows()) row.hidden = !row.querySelector("button").textContent.toLowerCase().includes(wanted);
    keepTabStop();
  });
  for (const { section } of classGalleries) {
    section.querySelector(".all")?.addEventListener("click", () => {
      chooseClass(null);
      (section.querySelector(".panels") ?? byId("find")).focus({ preventScroll: true });
    });
  }
  keepTabStop();
}
