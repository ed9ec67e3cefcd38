
// The galleries of small pictures. A scene is a figure as it is shown now: { figure, marks of each panel, caption }.

const TAGS_OF_A_THUMBNAIL = 6;

class Gallery {
  constructor(section) {
    Object.assign(this, packed.galleries[section.dataset.gallery]);
    this.section = section;
    this.heading = section.querySelector("h2").textContent;
    this.kinds = section.querySelector(".kinds");
    this.controls = this.followsSlider ? [byId("threshold"), this.kinds] : [this.kinds];
    const indices = new Set([this.figures, this.forCrops, ...Object.values(this.byClass)].flat());
    this.everyFigure = [...indices].map((one) => packed.figures[one]);
    this.hidden = new Set();
    this.addKinds();
    this.choose(null);
  }

  addKinds() {
    const panels = this.everyFigure.flatMap((figure) => figure.panels);
    const present = new Set(panels.flatMap((panel) => panel.marks.map(([kind]) => packed.words[kind])));
    if (present.has("label")) present.add("missed");
    for (const kind of Object.keys(KINDS).filter((one) => present.has(one))) {
      const box = element("input", { type: "checkbox", checked: true, value: kind });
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
    const values = chosen && { "{name}": chosen.name, "{count}": grouped(this.classCounts[chosen.id] ?? 0) };
    this.section.querySelector("h2").textContent = chosen ? this.classHeading.replace(/\{\w+\}/g, (key) => values[key]) : this.heading;
    this.section.querySelector(".all")?.toggleAttribute("hidden", !chosen);
    this.thumbnails = this.shown.map((figure, index) => {
      const pictures = figure.panels.map((panel) => new Picture(panel, { mostTags: TAGS_OF_A_THUMBNAIL }));
      return thumbnailOf(this, index, figure, pictures);
    });
    const list = this.section.querySelector(".pictures");
    list.dataset.panels = this.shown[0]?.panels.length ?? 1;
    list.replaceChildren(...this.thumbnails.map(({ node }) => node));
    if (!this.shown.length) list.append(element("p", { className: "note" }, "There is no picture to show."));
    this.redraw();
  }

  scene(index) {
    return this.sceneOf(this.shown[index], this.chosen?.name, this.hidden);
  }

  // With a class's name, the marks of other classes are faint, and the caption does not count them.
  sceneOf(figure, name, hidden) {
    const isFaint = (mark) => name !== undefined && mark.name !== name && mark.remark !== `labelled ${name}`;
    const threshold = this.followsSlider ? level() : 0;
    const marks = figure.panels.map((panel) =>
      (this.followsSlider ? marksAt(panel, threshold) : marksOf(panel))
        .filter((mark) => !hidden.has(mark.kind))
        .map((mark) => ({ ...mark, isFaint: isFaint(mark) }))
        .sort((one, other) => one.isFaint - other.isFaint || byImportance(one, other)),
    );
    const remarks = [
      this.tallied(marks) + (name === undefined ? "" : ` (${name} only)`),
      name === undefined && !hidden.size && figure.note,
      figure.panels.some((panel) => panel.leftOutFrom >= threshold) && "some boxes are left out",
    ].filter(Boolean);
    return { figure, marks, caption: remarks.length ? `${figure.name}: ${remarks.join("; ")}` : figure.name };
  }

  tallied(marks) {
    const parts = this.tallies.flatMap(([words, kinds, panels]) => {
      const count = panels.flatMap((panel) => marks[panel]).filter((mark) => !mark.isFaint && kinds.includes(mark.kind)).length;
      return count ? [`${count} ${words}`] : [];
    });
    return parts.join(", ") || (this.tallies.length ? "nothing to count" : "");
  }

  redraw() {
    this.thumbnails.forEach(({ pictures, caption }, index) => {
      const scene = this.scene(index);
      caption.textContent = scene.caption;
      pictures.forEach((picture, panel) => picture.show(scene.marks[panel]));
    });
    if (viewer.source === this) viewer.redraw();
  }
}

function thumbnailOf(source, index, figure, pictures) {
  const properties = { className: "panels", ariaLabel: `Enlarge ${figure.name}`, onclick: () => viewer.open(source, index) };
  const button = element("button", properties, ...pictures.map(({ node }) => node));
  const caption = element("figcaption");
  return { node: element("figure", {}, button, caption), button, pictures, caption };
}

const galleries = Object.fromEntries(
  [...document.querySelectorAll("[data-gallery]")].map((section) => [section.dataset.gallery, new Gallery(section)]),
);
