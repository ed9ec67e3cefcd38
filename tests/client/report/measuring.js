// Opens every picture of a page's galleries, and reports what is on the screen. It reads only the document.
async (classes) => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const area = (...rectangles) => {
    const [left, top] = ["left", "top"].map((side) => Math.max(...rectangles.map((one) => one[side])));
    const [right, bottom] = ["right", "bottom"].map((side) => Math.min(...rectangles.map((one) => one[side])));
    return Math.max(0, right - left) * Math.max(0, bottom - top);
  };
  const sum = (values) => values.reduce((one, other) => one + other, 0);
  const panel = (frame) => {
    const edge = frame.getBoundingClientRect();
    const tags = all(".tag", frame).map((tag) => ({ tag, place: tag.getBoundingClientRect() }));
    const boxes = all(".box:not(.faint)", frame);
    const hidden = tags.map(({ tag, place }) => {
      const covered = sum(tags.filter((other) => other.tag !== tag).map((other) => area(place, other.place)));
      return 1 - ((area(place, edge) - covered) / area(place)) * (tag.clientWidth / tag.scrollWidth);
    });
    const covered = boxes
      .map((box) => box.getBoundingClientRect())
      .filter((box) => area(box, edge) > 50)
      .map((box) => sum(tags.map(({ place }) => area(place, box))) / area(box, edge));
    const texts = tags.map(({ tag }) => tag.textContent);
    const width = frame.querySelector(".photo").getBoundingClientRect().width;
    return { hidden, covered, texts, width, boxes: boxes.map((box) => [box.dataset.kind, box.title]) };
  };
  const dialog = document.querySelector("dialog");
  const seen = [];
  const look = async (chosen) => {
    for (const gallery of all(chosen ? ".explorer .gallery" : ".gallery")) {
      const figures = all("figure", gallery);
      figures[0]?.querySelector("button").click();
      for (const figure of figures) {
        const small = all(".frame", figure).map(panel);
        const large = all(".frame", dialog).map(panel);
        const listed = all("#listed button").length;
        const captions = [figure.querySelector("figcaption"), document.getElementById("large-caption")].map((one) => one.textContent);
        for (let step = 0; step < 3; step++) document.getElementById("zoom-in").click();
        const zoomed = all(".frame", dialog).map(panel);
        const spills = dialog.scrollWidth > dialog.clientWidth;
        seen.push({ gallery: gallery.dataset.gallery, chosen, captions, small, large, zoomed, listed, spills });
        document.getElementById("next").click();
      }
      if (figures.length) await new Promise((done) => (dialog.addEventListener("close", done, { once: true }), dialog.close()));
    }
  };
  await look(null);
  for (const button of all("#classes tbody button").slice(0, classes)) {
    button.click();
    await look(button.textContent);
  }
  return seen;
}
