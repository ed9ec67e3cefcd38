
// The enlarged picture, with its zoom and its list of boxes. The panels of a figure share one view.

const ZOOM_STEP = 1.5;
const MOST_ZOOM_TO_A_BOX = 6;
const PAN_STEP = 60; // pixels
const TAP = 5; // a pointer that moves fewer pixels selects a box

class Viewer {
  constructor() {
    [this.dialog, this.stage, this.list] = ["enlarged", "large", "listed"].map(byId);
    this.pointers = new Map();
    const clicks = {
      previous: () => this.turn(-1),
      next: () => this.turn(1),
      close: () => this.dialog.close(),
      "zoom-in": () => this.zoom(ZOOM_STEP),
      "zoom-out": () => this.zoom(1 / ZOOM_STEP),
      fit: () => this.look(WHOLE),
    };
    for (const [id, click] of Object.entries(clicks)) byId(id).onclick = click;
    this.dialog.addEventListener("keydown", (event) => this.onKey(event));
    moveByArrows(this.list, () => [...this.list.querySelectorAll("button")]);
  }

  // `source` is a gallery, or the crops. The dialog borrows its controls, and leaves stand-ins so that the page stays still.
  open(source, index) {
    const standIns = source.controls.map((control) => element("div", { style: `height: ${control.offsetHeight}px` }));
    source.controls.forEach((control, at) => control.replaceWith(standIns[at]));
    byId("borrowed").append(...source.controls);
    this.dialog.onclose = () => {
      standIns.forEach((standIn, at) => standIn.replaceWith(source.controls[at]));
      source.thumbnails[this.index].button.focus();
      this.source = null;
    };
    this.source = source;
    this.dialog.showModal();
    this.showFigure(index);
  }

  turn(step) {
    const count = this.source.thumbnails.length;
    this.showFigure((this.index + step + count) % count);
  }

  showFigure(index) {
    const { figure, subject } = this.source.scene(index);
    const hadFocus = this.list.contains(document.activeElement);
    Object.assign(this, { index, view: WHOLE, selected: subject && { panel: 0, index: subject.index } });
    this.pictures = figure.panels.map((panel) => new Picture(panel, { viewOf: () => this.view, isNumbered: true }));
    for (const picture of this.pictures) this.follow(picture);
    this.pointers.clear();
    this.stage.replaceChildren(...this.pictures.map(({ node }) => node));
    this.dialog.classList.toggle("no-boxes", !figure.panels.some((panel) => panel.marks.length));
    byId("enlarged-name").textContent = `${index + 1} of ${this.source.thumbnails.length}`;
    this.redraw();
    this.look(subject ? this.pictures[0].viewAround(subject.box, MOST_ZOOM_TO_A_BOX / 2) : WHOLE);
    if (hadFocus) (this.list.querySelector("[tabindex='0']") ?? this.stage).focus({ preventScroll: true });
  }

  redraw() {
    const { figure, marks, caption } = this.source.scene(this.index);
    this.marks = marks;
    this.rows = [];
    const parts = marks.flatMap((own, panel) => {
      const rows = own.filter((mark) => !mark.isFaint).map((mark) => this.addRow(mark, panel));
      const { title } = figure.panels[panel];
      return [...(title ? [element("h3", {}, title)] : []), element("ul", {}, ...rows)];
    });
    this.list.replaceChildren(...parts);
    byId("large-caption").textContent = caption;
    this.select(this.selected);
  }

  addRow(mark, panel) {
    mark.number = this.rows.length + 1;
    const number = styled(element("span", { className: "swatch" }, `#${mark.number}`), mark.kind);
    const kind = element("span", { className: "note" }, KINDS[mark.kind][0]);
    const button = element("button", {}, number, " ", element("span", {}, textOf(mark), " ", kind));
    const which = { panel, index: mark.index };
    button.onfocus = () => {
      this.select(which);
      if (this.view.zoom > 1) this.look(this.pictures[panel].viewAround(mark.box, this.view.zoom));
    };
    button.onclick = () => {
      this.select(which);
      this.look(this.pictures[panel].viewAround(mark.box, MOST_ZOOM_TO_A_BOX));
      this.pictures[panel].node.scrollIntoView({ block: "nearest" });
    };
    this.rows.push({ mark, panel, button });
    return element("li", {}, button);
  }

  // A mark, as { panel, index }, or nothing. Returns its button in the list.
  select(which) {
    this.selected = which;
    const row = this.rows.find(({ mark, panel }) => panel === which?.panel && mark.index === which.index);
    for (const one of this.rows) one.button.ariaCurrent = String(one === row);
    setTabStop(this.rows.map(({ button }) => button), row?.button);
    this.pictures.forEach((picture, panel) => picture.show(this.marks[panel], row?.mark));
    return row?.button;
  }

  look(view, picture = this.pictures[0]) {
    this.view = picture.possible(view);
    this.stage.classList.toggle("zoomed", this.view.zoom > 1);
    byId("zoom").value = `${this.view.zoom.toFixed(1)}×`;
    for (const one of this.pictures) one.place();
  }

  // The point of the frame that is `offset` from its centre stays where it is.
  zoom(factor, picture = this.pictures[0], offset = [0, 0]) {
    const zoom = clamp(this.view.zoom * factor, 1, MOST_ZOOM);
    const [before, after] = [picture.photoSize(this.view.zoom), picture.photoSize(zoom)];
    const [x, y] = [this.view.x, this.view.y].map((centre, axis) => centre + offset[axis] / before[axis] - offset[axis] / after[axis]);
    this.look({ zoom, x, y }, picture);
  }

  pan([across, down], picture = this.pictures[0]) {
    const [width, height] = picture.photoSize(this.view.zoom);
    this.look({ ...this.view, x: this.view.x + across / width, y: this.view.y + down / height }, picture);
  }

  onKey(event) {
    if (event.target === slider || event.ctrlKey || event.metaKey || event.altKey) return;
    const arrow = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    const factor = { "+": ZOOM_STEP, "=": ZOOM_STEP, "-": 1 / ZOOM_STEP, 0: 0 }[event.key];
    if (factor !== undefined) this.zoom(factor);
    else if (arrow && event.target === this.stage && this.view.zoom > 1) this.pan(arrow.map((step) => step * PAN_STEP));
    else if (arrow?.[0]) this.turn(arrow[0]);
    else return;
    event.preventDefault();
  }

  // The wheel, a double click or a pinch zooms, a drag pans, and a tap selects.
  follow(picture) {
    const { frame } = picture;
    const pointOf = (event) => [event.clientX - frame.getBoundingClientRect().x, event.clientY - frame.getBoundingClientRect().y];
    const offsetOf = (point) => point.map((value, axis) => value - picture.frameSize[axis] / 2);
    const distance = (one, other) => Math.hypot(one[0] - other[0], one[1] - other[1]);
    let travelled = 0;
    frame.onwheel = (event) => {
      event.preventDefault();
      this.zoom(ZOOM_STEP ** -clamp(event.deltaY / 100, -1, 1), picture, offsetOf(pointOf(event)));
    };
    frame.ondblclick = (event) => this.zoom(2, picture, offsetOf(pointOf(event)));
    frame.onpointerdown = (event) => {
      if (event.button) return;
      frame.setPointerCapture(event.pointerId);
      this.pointers.set(event.pointerId, pointOf(event));
      travelled = 0;
    };
    frame.onpointermove = (event) => {
      const [from, to] = [this.pointers.get(event.pointerId), pointOf(event)];
      if (!from) return;
      const other = [...this.pointers.values()].find((point) => point !== from);
      this.pointers.set(event.pointerId, to);
      travelled += distance(from, to);
      if (other) this.zoom(distance(to, other) / Math.max(1, distance(from, other)), picture, offsetOf(other));
      else this.pan([from[0] - to[0], from[1] - to[1]], picture);
    };
    frame.onpointerup = frame.onpointercancel = (event) => this.pointers.delete(event.pointerId);
    frame.onclick = (event) => {
      if (travelled > TAP) return;
      const mark = picture.markAt(pointOf(event));
      const button = this.select(mark && { panel: this.pictures.indexOf(picture), index: mark.index });
      if (button) this.list.scrollTop = button.offsetTop - this.list.clientHeight / 2;
    };
  }
}

const viewer = new Viewer();
