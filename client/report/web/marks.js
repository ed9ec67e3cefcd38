
// A mark is one box of a picture: a label or a detection.

// Each kind of mark: its name, its colour, and whether it is dashed, as labels are. Those that matter more come first.
const KINDS = {
  missed: ["missed object", "#ffd02e", true],
  wrong_class: [packed.kindNames.wrong_class, "#ff8ad8"],
  poor_box: [packed.kindNames.poor_box, "#ffa14a"],
  wrong_class_and_box: [packed.kindNames.wrong_class_and_box, "#c3a6ff"],
  duplicate: [packed.kindNames.duplicate, "#6cc7ff"],
  background: [packed.kindNames.background, "#ff7a7a"],
  right: ["right", "#45e08b"],
  detection: ["detection", "#6cc7ff"],
  lost: ["lost: the new model misses it", "#ff7a7a", true],
  gained: ["gained: the base misses it", "#ffd02e", true],
  found: ["found by this model alone", "#45e08b"],
  false: ["false box", "#c3a6ff"],
  both: ["found by both", "#6cc7ff"],
  neither: ["missed by both", "#aab2c0", true],
  only: ["on one side only", "#ff7a7a"],
  shared: ["on both sides", "#45e08b"],
  label: ["found object", "#ffffff", true],
  known: ["labelled object", "#ffffff", true],
  crowd: ["crowd", "#aab2c0", true],
  ignored: ["not counted", "#aab2c0"],
};
const QUIET = ["false", "right", "shared", "both", "neither", "crowd", "ignored", "known", "label"];

function styled(made, kind) {
  const [, colour, isDashed] = KINDS[kind];
  made.style.setProperty("--colour", colour);
  made.classList.toggle("dashed", Boolean(isDashed));
  return made;
}

function marksOf(panel) {
  return panel.marks.map(([kind, name, remark, takes, score, takenAt, ...box], index) => {
    const { words } = packed;
    const paths = panel.shapes[index] ?? [];
    return { index, kind: words[kind], name: words[name], remark: words[remark], takes: words[takes], score, takenAt, box, paths };
  });
}

// Those that the slider keeps. A label is missed once its detection falls below the threshold.
function marksAt(panel, threshold) {
  return marksOf(panel)
    .filter((mark) => mark.kind === "label" || mark.kind === "crowd" || mark.score >= threshold)
    .map((mark) => (mark.kind === "label" ? { ...mark, kind: mark.score < threshold ? "missed" : "label", score: -1 } : mark));
}

const areaOf = ([, , width, height]) => width * height;

function sharedArea([x, y, width, height], [otherX, otherY, otherWidth, otherHeight]) {
  const across = Math.min(x + width, otherX + otherWidth) - Math.max(x, otherX);
  const down = Math.min(y + height, otherY + otherHeight) - Math.max(y, otherY);
  return across > 0 && down > 0 ? across * down : 0;
}

// Mistakes first, and the larger of them first.
function byImportance(one, other) {
  return QUIET.indexOf(one.kind) - QUIET.indexOf(other.kind) || areaOf(other.box) - areaOf(one.box);
}

// The score is cut, not rounded, so that none seems to reach a threshold that it misses.
function textOf(mark) {
  const score = mark.score < 0 ? "" : ` ${packed.levels[mark.score].toFixed(12).slice(0, 4)}`;
  return `${mark.name}${score}${mark.remark && `, ${mark.remark}`}`;
}
