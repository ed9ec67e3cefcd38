
// A tag is the text beside a box. Tags give way to each other and to the objects. Rectangles are [x, y, width, height].

const TAG_FONT = "12px system-ui, sans-serif";
const TAG_HEIGHT = 15;
const TAG_PADDING = 6;
const MOST_OF_A_BOX = 0.25; // that all tags together may cover
const MOST_OF_A_FRAME = 0.2; // that whole texts may cover
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: TAG_FONT });

// The places that touch `box`, the best first. A label's is below it, clear of its detection's.
function placesBeside([x, y, across, down], width, mark) {
  const [left, middle, right] = [x, x + (across - width) / 2, x + across - width];
  const columns = mark.paths[0] ? [middle, left, right] : [left, right, middle];
  const [outside, inside] = [[y - TAG_HEIGHT, y + down], [y, y + down - TAG_HEIGHT]];
  if (KINDS[mark.kind][2]) [outside, inside].forEach((rows) => rows.reverse());
  const grid = (lefts, tops) => tops.flatMap((top) => lefts.map((start) => [start, top]));
  return [...grid(columns, outside), ...grid(columns, inside), ...grid([x + across, x - width], inside)];
}

class TagLayout {
  // `boxes` are the parts of the objects that are in view, in the frame's pixels.
  constructor(frameSize, boxes) {
    this.frameSize = frameSize;
    this.room = boxes.map((box) => ({ box, left: MOST_OF_A_BOX * areaOf(box) }));
    this.textRoom = MOST_OF_A_FRAME * frameSize[0] * frameSize[1];
    this.taken = [];
  }

  // Returns the tag's rectangle, or nothing if it has no room. One that `mustShow` may cover objects.
  place(text, box, mark, mustShow = false) {
    const [frameWidth, frameHeight] = this.frameSize;
    const width = Math.min(Math.ceil(ruler.measureText(text).width) + TAG_PADDING, frameWidth);
    const places = placesBeside(box, width, mark).map(([x, y]) => [
      Math.floor(clamp(x, 0, frameWidth - width)), Math.floor(clamp(y, 0, frameHeight - TAG_HEIGHT)), width, TAG_HEIGHT,
    ]);
    const place = places.find((one) => this.isFree(one)) ?? (mustShow ? places[0] : undefined);
    if (!place) return undefined;
    this.taken.push([place[0] - 1, place[1] - 1, width + 2, TAG_HEIGHT + 2]);
    this.textRoom -= areaOf(place);
    for (const object of this.room) object.left = Math.max(0, object.left - sharedArea(place, object.box));
    return place;
  }

  isFree(place) {
    return !this.taken.some((other) => sharedArea(place, other)) && this.room.every(({ box, left }) => sharedArea(place, box) <= left);
  }
}
