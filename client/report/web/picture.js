
// One picture in its frame, with its marks, at any zoom.

const GRID = 1000; // the steps of a shape's path along the picture's longer side
const PARTS = ["rings", "lines", "dots", "white dots"];
const WHOLE = { zoom: 1, x: 0.5, y: 0.5 }; // a view: x and y are its centre, as shares of the picture
const MOST_ZOOM = 32;
const BORDERS = 4; // pixels: no box is drawn smaller
const TINY = 0.02; // of the picture's longer side: a smaller shape is hard to find without its box
const CONTEXT = 1.8; // a view of a box is this many times its size

class Picture {
  // `viewOf` gives the view to show. At most `mostTags` marks get their text. With `isNumbered`, others get their number.
  constructor(panel, { viewOf = () => WHOLE, mostTags = Infinity, isNumbered = false }) {
    Object.assign(this, { size: panel.size, viewOf, mostTags, isNumbered, marks: [] });
    const image = panel.picture === null ? [] : [element("img", { src: packed.pictures[panel.picture], alt: "", draggable: false })];
    this.boxes = element("span", { className: "boxes" });
    this.tags = element("span", { className: "tags", ariaHidden: "true" });
    this.tags.style.font = TAG_FONT;
    this.photo = element("span", { className: "photo" }, ...image, this.boxes);
    this.frame = element("span", { className: "frame" }, this.photo, this.tags);
    this.frame.style.setProperty("--ratio", this.size[0] / this.size[1]);
    this.node = element("span", { className: "panel" }, panel.title, this.frame);
    new ResizeObserver(() => this.place()).observe(this.frame);
  }

  // `marks` are in the order of their importance.
  show(marks, selected) {
    Object.assign(this, { marks, selected });
    const lowestFirst = marks.toSorted((one, other) => (other === selected) - (one === selected)).reverse();
    this.boxes.replaceChildren(this.shapes(lowestFirst), ...lowestFirst.map((mark) => this.box(mark)));
    this.place();
  }

  marked(made, mark) {
    made.classList.toggle("faint", Boolean(mark.isFaint));
    made.classList.toggle("selected", mark === this.selected);
    return styled(made, mark.kind);
  }

  shapes(marks) {
    const groups = marks.filter((mark) => mark.paths.length).map((mark) => {
      const paths = mark.paths.map((d, part) => drawn("path", { d, class: PARTS[part] }));
      return this.marked(drawn("g", { "data-shape": mark.kind }, ...paths), mark);
    });
    const [across, down] = this.size.map((side) => (GRID * side) / Math.max(...this.size));
    return drawn("svg", { viewBox: `0 0 ${across} ${down}`, preserveAspectRatio: "none" }, ...groups);
  }

  box(mark) {
    const [left, top, width, height] = this.sharesOf(mark.box).map((share) => `${100 * share}%`);
    const box = element("span", { className: "box", title: `${textOf(mark)} (${KINDS[mark.kind][0]})` });
    Object.assign(box.style, { left, top, width, height });
    box.dataset.kind = mark.kind;
    box.classList.toggle("outlined", Boolean(mark.paths[0]) && Math.max(...mark.box.slice(2)) > TINY * Math.max(...this.size));
    box.classList.toggle("posed", mark.paths.length > 1);
    return this.marked(box, mark);
  }

  sharesOf(box) {
    return box.map((value, index) => value / this.size[index % 2]);
  }

  get frameSize() {
    const { width, height } = this.frame.getBoundingClientRect();
    return [width, height];
  }

  photoSize(zoom) {
    const scale = zoom * Math.min(...this.frameSize.map((side, axis) => side / this.size[axis]));
    return this.size.map((side) => side * scale);
  }

  // The nearest view that leaves no more of the frame empty than it must.
  possible(view) {
    const zoom = clamp(view.zoom, 1, MOST_ZOOM);
    const [x, y] = this.photoSize(zoom).map((side, axis) => {
      const margin = Math.min(0.5, this.frameSize[axis] / side / 2);
      return clamp([view.x, view.y][axis], margin, 1 - margin);
    });
    return { zoom, x, y };
  }

  viewAround(box, mostZoom = MOST_ZOOM) {
    const [x, y, ...sides] = this.sharesOf(box);
    const zooms = this.photoSize(1).map((side, axis) => this.frameSize[axis] / (CONTEXT * sides[axis] * side));
    return this.possible({ zoom: Math.min(...zooms, mostZoom), x: x + sides[0] / 2, y: y + sides[1] / 2 });
  }

  // The part of a mark's box that is in view, in the frame's pixels, or nothing.
  inFrame(mark) {
    const [left, top, across, down] = this.rectangle;
    const [x, y, width, height] = this.sharesOf(mark.box).map((share, index) => share * (index % 2 ? down : across));
    const [fromX, toX] = [left + x, left + x + Math.max(width, BORDERS)].map((end) => clamp(end, 0, this.shownSize[0]));
    const [fromY, toY] = [top + y, top + y + Math.max(height, BORDERS)].map((end) => clamp(end, 0, this.shownSize[1]));
    return toX > fromX && toY > fromY ? [fromX, fromY, toX - fromX, toY - fromY] : undefined;
  }

  place() {
    this.shownSize = this.frameSize;
    if (!this.shownSize.every(Boolean)) return;
    const { zoom, x, y } = this.possible(this.viewOf(this));
    const [across, down] = this.photoSize(zoom);
    this.rectangle = [this.shownSize[0] / 2 - x * across, this.shownSize[1] / 2 - y * down, across, down];
    const [left, top, width, height] = this.rectangle.map((value) => `${value}px`);
    Object.assign(this.photo.style, { left, top, width, height });
    this.placeTags();
  }

  placeTags() {
    const inView = this.marks.map((mark) => ({ mark, box: this.inFrame(mark) })).filter(({ mark, box }) => box && !mark.isFaint);
    const layout = new TagLayout(this.shownSize, inView.map(({ box }) => box));
    const tags = [];
    const add = (text, { mark, box }) => {
      const place = layout.place(text, box, mark, mark === this.selected);
      if (!place) return false;
      const [left, top, width, height] = place.map((value) => `${value}px`);
      tags.push(styled(element("span", { className: "tag" }, text), mark.kind));
      Object.assign(tags.at(-1).style, { left, top, width, height });
      return true;
    };
    // The text of a found object's label would only repeat its detection's.
    const wanted = inView.filter(({ mark }) => mark === this.selected || mark.kind !== "label");
    wanted.sort((one, other) => (other.mark === this.selected) - (one.mark === this.selected));
    for (const one of wanted) {
      if (tags.length >= this.mostTags) break;
      const hasText = layout.textRoom > 0 && (add(textOf(one.mark), one) || add(textOf({ ...one.mark, remark: "" }), one));
      if (!hasText && this.isNumbered) add(`#${one.mark.number}`, one);
    }
    this.tags.replaceChildren(...tags);
  }

  // The smallest mark at a point of the frame. A finger may miss it by a little.
  markAt([x, y]) {
    const near = this.marks.filter((mark) => !mark.isFaint && sharedArea(this.inFrame(mark) ?? [0, 0, 0, 0], [x - 4, y - 4, 8, 8]));
    return near.sort((one, other) => (one.kind === "label") - (other.kind === "label") || areaOf(one.box) - areaOf(other.box))[0];
  }
}
