// Draws the packed figures, and enlarges them. Users' text is only ever set as text.

const byId = (id) => document.getElementById(id);
const packed = JSON.parse(byId("packed").textContent);
const slider = byId("slider");
const dialog = byId("enlarged");
const level = () => Math.round(100 * slider.value);

// Each kind of box: its name, its colour, and whether it is dashed, as labels are.
const KINDS = {
  label: ["label, found", "#ffffff", true],
  missed: ["missed", "#ffd02e", true],
  right: ["right", "#45e08b"],
  wrong_class: ["wrong class", "#ff8ad8"],
  poor_box: ["poor box", "#ffa14a"],
  wrong_class_and_box: ["both wrong", "#c3a6ff"],
  duplicate: ["duplicate", "#6cc7ff"],
  background: ["background", "#ff7a7a"],
  crowd: ["crowd", "#aab2c0", true],
  ignored: ["not counted", "#aab2c0"],
  known: ["label", "#ffffff", true],
  detection: ["detection", "#6cc7ff"],
  found: ["found by this model alone", "#45e08b"],
  lost: ["lost", "#ff7a7a", true],
  gained: ["missed before", "#ffd02e", true],
  false: ["false", "#c3a6ff"],
  only: ["on one side only", "#ff7a7a"],
  shared: ["on both sides", "#45e08b"],
};
const QUIET = new Set(["label", "crowd", "ignored", "known", "right", "shared", "false"]);
const FALSE = new Set(["wrong_class", "poor_box", "wrong_class_and_box", "duplicate", "background"]);
const CAPTIONS = 6; // on a small picture
const SHAPE_CAPTIONS = 10; // on a large one, where more would hide the shapes
const GRID = 1000; // the steps of a shape's path along the picture's longer side
const PARTS = ["rings", "lines", "dots", "white dots"];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function styled(made, kind) {
  const [, colour, isDashed] = KINDS[kind];
  made.style.setProperty("--colour", colour);
  made.classList.toggle("dashed", Boolean(isDashed));
  return made;
}

function drawn(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

class Gallery {
  constructor(section) {
    Object.assign(this, packed.galleries[section.dataset.gallery]);
    this.section = section;
    this.heading = section.querySelector("h2").textContent;
    this.kinds = section.querySelector(".kinds");
    this.hidden = new Set();
    this.addKinds();
    this.choose(null);
  }

  addKinds() {
    const panels = [this.figures, ...Object.values(this.byClass)].flat().flatMap((one) => packed.figures[one].panels);
    const present = new Set(panels.flatMap((panel) => panel.marks.map(([kind]) => packed.words[kind])));
    if (present.has("label")) present.add("missed");
    for (const kind of Object.keys(KINDS).filter((one) => present.has(one))) {
      const box = element("input", { type: "checkbox", checked: true });
      box.addEventListener("change", () => {
        this.hidden[box.checked ? "delete" : "add"](kind);
        this.redraw();
      });
      this.kinds.append(styled(element("label", {}, box, KINDS[kind][0]), kind));
    }
  }

  // A class, as { id, name }, or null for all.
  choose(chosen) {
    this.chosen = chosen;
    this.shown = (chosen ? (this.byClass[chosen.id] ?? []) : this.figures).map((one) => packed.figures[one]);
    this.section.querySelector("h2").textContent = chosen ? `Worst cases of ${chosen.name}` : this.heading;
    this.section.querySelector(".all")?.toggleAttribute("hidden", !chosen);
    this.views = this.shown.map((figure, index) => this.view(figure, () => enlarge(this, index)));
    const list = this.section.querySelector(".pictures");
    list.dataset.panels = this.shown[0]?.panels.length ?? 1;
    list.replaceChildren(...this.views.map((view) => view.node));
    if (!this.views.length) list.append(element("p", { className: "note" }, "There is no picture to show."));
    this.redraw();
  }

  // With `open` it is small, and a button.
  view(figure, open) {
    const layers = figure.panels.map(() => element("span", { className: "boxes" }));
    const panels = figure.panels.map(({ title, picture, size: [width, height] }, index) => {
      const image = picture === null ? [] : [element("img", { src: packed.pictures[picture], alt: "" })];
      const photo = element("span", { className: "photo" }, ...image, layers[index]);
      photo.style.setProperty("--ratio", width / height);
      return element("span", { className: "panel" }, title, element("span", { className: "frame" }, photo));
    });
    const holder = element(open ? "button" : "div", { className: "panels" }, ...panels);
    if (open) Object.assign(holder, { ariaLabel: `Enlarge ${figure.name}`, onclick: open });
    const caption = element("figcaption");
    const draw = () => {
      const marks = figure.panels.map((panel) => this.marksOf(panel));
      figure.panels.forEach((panel, index) => layers[index].replaceChildren(...this.layer(marks[index], panel.size, open)));
      caption.textContent = `${figure.name}${this.noteOn(figure, marks[0])}`;
    };
    return { node: element("figure", {}, holder, caption), draw };
  }

  // Those at the slider's threshold. A label is missed once its detection falls below it.
  marksOf(panel) {
    const marks = panel.marks.map(([kind, name, remark, score, ...box], index) => ({
      kind: packed.words[kind], name: packed.words[name], remark: packed.words[remark], score, box,
      paths: panel.shapes[index] ?? [],
    }));
    if (!this.followsSlider) return marks;
    const atLevel = (mark) => ({ ...mark, kind: mark.score < level() ? "missed" : "label", score: -1 });
    return marks
      .filter((mark) => mark.kind === "label" || mark.kind === "crowd" || mark.score >= level())
      .map((mark) => (mark.kind === "label" ? atLevel(mark) : mark));
  }

  isChosen(mark) {
    return !this.chosen || mark.name === this.chosen.name || mark.remark === `labelled ${this.chosen.name}`;
  }

  layer(marks, size, isSmall) {
    const visible = marks.filter((mark) => !this.hidden.has(mark.kind));
    return [this.shapes(visible, size), ...this.boxes(visible, size, isSmall)];
  }

  shapes(visible, size) {
    const groups = visible.filter((mark) => mark.paths.length).reverse().map((mark) => {
      const paths = mark.paths.map((d, part) => drawn("path", { d, class: PARTS[part] }));
      const group = styled(drawn("g", { "data-shape": mark.kind }, ...paths), mark.kind);
      group.classList.toggle("faint", !this.isChosen(mark));
      return group;
    });
    const [across, down] = size.map((side) => (GRID * side) / Math.max(...size));
    return drawn("svg", { viewBox: `0 0 ${across} ${down}`, preserveAspectRatio: "none" }, ...groups);
  }

  boxes(visible, [width, height], isSmall) {
    const area = (mark) => mark.box[2] * mark.box[3];
    const telling = visible.filter((mark) => this.isChosen(mark) && mark.kind !== "label" && !(isSmall && mark.kind === "known"));
    telling.sort((one, other) => QUIET.has(one.kind) - QUIET.has(other.kind) || area(other) - area(one));
    const most = isSmall ? CAPTIONS : telling.some((mark) => mark.paths.length) ? SHAPE_CAPTIONS : Infinity;
    const captioned = new Set(telling.slice(0, most));
    return visible.reverse().map((mark) => {
      const [x, y, across, down] = mark.box.map((value, index) => (100 * value) / (index % 2 ? height : width));
      const score = mark.score < 0 ? "" : ` ${(mark.score / 100).toFixed(2)}`;
      const text = `${mark.name}${score}${mark.remark && `, ${mark.remark}`}`;
      const box = styled(element("span", { className: "box", title: `${text} (${KINDS[mark.kind][0]})` }), mark.kind);
      Object.assign(box.style, { left: `${x}%`, top: `${y}%`, width: `${across}%`, height: `${down}%` });
      box.dataset.kind = mark.kind;
      box.classList.toggle("faint", !this.isChosen(mark));
      box.classList.toggle("outlined", Boolean(mark.paths[0]));
      box.classList.toggle("posed", mark.paths.length > 1);
      // A caption stays inside the picture; a label's goes below, clear of its detection's.
      const isBelow = KINDS[mark.kind][2];
      box.classList.toggle("inside", isBelow ? y + down > 90 : y < 10);
      box.classList.toggle("leftward", x > 55);
      if (captioned.has(mark)) box.append(element("span", {}, text));
      return box;
    });
  }

  noteOn(figure, marks) {
    const from = this.followsSlider ? level() : 0;
    const cut = figure.panels.some((panel) => panel.leftOutFrom >= from) ? "; some boxes are left out" : "";
    if (!this.followsSlider || !byId("counts")) return `${figure.note && `: ${figure.note}`}${cut}`;
    const own = marks.filter((mark) => !this.chosen || mark.name === this.chosen.name);
    const missed = own.filter((mark) => mark.kind === "missed").length;
    return `: ${missed} missed, ${own.filter((mark) => FALSE.has(mark.kind)).length} false${cut}`;
  }

  redraw() {
    for (const view of this.views) view.draw();
    if (enlarged?.gallery === this) enlarged.view.draw();
  }
}

let enlarged = null;

// The dialog borrows the gallery's controls, and leaves stand-ins of their size so that the page stays still.
function enlarge(gallery, index) {
  if (!enlarged) {
    const controls = gallery.followsSlider ? [byId("threshold"), gallery.kinds] : [gallery.kinds];
    const standIns = controls.map((control) => element("div", { style: `height: ${control.offsetHeight}px` }));
    controls.forEach((control, at) => control.replaceWith(standIns[at]));
    byId("borrowed").append(...controls);
    dialog.onclose = () => {
      standIns.forEach((standIn, at) => standIn.replaceWith(controls[at]));
      gallery.views[enlarged.index].node.querySelector("button").focus();
      enlarged = null;
    };
    dialog.showModal();
  }
  enlarged = { gallery, index, view: gallery.view(gallery.shown[index]) };
  enlarged.view.draw();
  byId("enlarged-name").textContent = `${index + 1} of ${gallery.shown.length}`;
  byId("large").replaceChildren(enlarged.view.node);
}

function turn(step) {
  const count = enlarged.gallery.shown.length;
  enlarge(enlarged.gallery, (enlarged.index + step + count) % count);
}

byId("previous").onclick = () => turn(-1);
byId("next").onclick = () => turn(1);
byId("close").onclick = () => dialog.close();
dialog.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step && event.target !== slider) turn(step);
});

const galleries = Object.fromEntries(
  [...document.querySelectorAll("[data-gallery]")].map((section) => [section.dataset.gallery, new Gallery(section)]),
);
