
// Crops of the objects behind a count. They are cut from the pictures of the gallery of cases, at the slider's threshold.

const MOST_CROPS = 48;
const LEAST_CROP = 0.08; // of the picture's longer side, which keeps a crop from being a few pixels
const TOUCHES = 0.1; // the overlap from which a crop shows a label beside its detection

const isLabel = (mark) => mark.kind === "label" || mark.kind === "missed";

// A subject is what a button counts: { heading, totals at each level, holds(mark) }.
function subjectOf({ kind, confusion, cell }) {
  if (kind) return { heading: packed.kindNames[kind], totals: counts.kinds[kind], holds: (mark) => mark.kind === kind };
  if (cell) return subjectOfCell(...cell.split(" ").map(Number));
  const [labelled, detected, totals] = counts.confusions[confusion];
  return { heading: `${labelled} detected as ${detected}`, totals, holds: (mark) => mark.takes === labelled && mark.name === detected };
}

function subjectOfCell(row, column) {
  const names = counts.matrixNames;
  const [others, nothing] = [names.length, names.length + 1];
  const placeOf = (name) => (names.includes(name) ? names.indexOf(name) : others);
  const [labelled, detected] = [row, column].map((place) => names[place] ?? "other classes");
  const totals = counts.matrix[row][column];
  if (column === nothing) {
    const holds = (mark, threshold) => isLabel(mark) && placeOf(mark.name) === row && mark.takenAt < threshold;
    return { heading: `${labelled} with no detection`, totals, holds };
  }
  const isInColumn = (mark) => !KINDS[mark.kind][2] && placeOf(mark.name) === column;
  if (row === nothing) {
    return { heading: `${detected} with no label`, totals, holds: (mark) => isInColumn(mark) && !mark.takes && mark.kind !== "ignored" };
  }
  return { heading: `${labelled} detected as ${detected}`, totals, holds: (mark) => isInColumn(mark) && mark.takes && placeOf(mark.takes) === row };
}

// The label that a detection is about, if there is one.
function labelsBeside(mark, marks) {
  if (isLabel(mark) || mark.kind === "background") return [];
  const overlap = ({ box }) => sharedArea(mark.box, box) / (areaOf(mark.box) + areaOf(box) - sharedArea(mark.box, box));
  const near = marks.filter((one) => isLabel(one) && overlap(one) >= TOUCHES).sort((one, other) => overlap(other) - overlap(one));
  const isAbout = (one) => (mark.remark ? mark.remark === `labelled ${one.name}` : one.name === (mark.takes || mark.name));
  return near.length ? [{ ...(near.find(isAbout) ?? near[0]), kind: "known" }] : [];
}

function boxAround(marks, size) {
  const [[x, width], [y, height]] = [0, 1].map((axis) => {
    const from = Math.min(...marks.map(({ box }) => box[axis]));
    const to = Math.max(...marks.map(({ box }) => box[axis] + box[axis + 2]));
    const side = Math.max(to - from, (LEAST_CROP * Math.max(...size)) / CONTEXT);
    return [(from + to - side) / 2, side];
  });
  return [x, y, width, height];
}

class Crops {
  constructor(section, gallery) {
    Object.assign(this, { section, gallery, controls: [] });
    document.addEventListener("click", (event) => {
      const button = event.target.closest("button.count");
      if (button) this.choose(button);
    });
    section.querySelector("button").onclick = () => {
      section.hidden = true;
      const [[key, value]] = Object.entries(this.chosen);
      document.querySelector(`button[data-${key}="${value}"]`)?.focus();
    };
  }

  choose(button) {
    this.chosen = { ...button.dataset };
    button.closest(".columns, #matrix-section").after(this.section);
    this.section.hidden = false;
    this.redraw();
    this.section.querySelector("h2").focus({ preventScroll: true });
    bringIntoView(this.section);
  }

  redraw() {
    if (this.section.hidden) return;
    const [{ heading, totals, holds }, threshold] = [subjectOf(this.chosen), level()];
    const held = this.gallery.everyFigure.flatMap((figure) => {
      const marks = marksAt(figure.panels[0], threshold);
      return marks.filter((mark) => holds(mark, threshold)).map((mark) => ({ figure, mark, marks }));
    });
    held.sort((one, other) => other.mark.score - one.mark.score || areaOf(other.mark.box) - areaOf(one.mark.box));
    this.shown = held.slice(0, MOST_CROPS);
    this.thumbnails = this.shown.map((crop, index) => this.thumbnail(crop, index));
    const total = totals[threshold] ?? 0;
    const share = this.shown.length === total ? "" : ` Shown here: ${this.shown.length}, from the pictures that this page holds.`;
    this.section.querySelector("h2").textContent = `Crops: ${heading}`;
    this.section.querySelector("[role=status]").textContent = `${grouped(total)} at threshold ${thresholdText()}.${share}`;
    this.section.querySelector(".pictures").replaceChildren(...this.thumbnails.map(({ node }) => node));
    for (const { pictures } of this.thumbnails) pictures[0].place();
  }

  thumbnail({ figure, mark, marks }, index) {
    const [panel] = figure.panels;
    const shown = [mark, ...labelsBeside(mark, marks)];
    const picture = new Picture(panel, { viewOf: (own) => own.viewAround(boxAround(shown, panel.size)), mostTags: 0 });
    picture.show(shown);
    const thumbnail = thumbnailOf(this, index, figure, [picture]);
    const remark = shown[1] && shown[1].name !== mark.name ? `labelled ${shown[1].name}` : mark.remark;
    thumbnail.caption.append(element("strong", {}, textOf({ ...mark, remark })), " ", figure.name);
    return thumbnail;
  }

  scene(index) {
    const { figure, mark } = this.shown[index];
    return { ...this.gallery.sceneOf(figure, undefined, new Set()), subject: mark };
  }
}

const crops = byId("crops") && new Crops(byId("crops"), galleries.cases);
