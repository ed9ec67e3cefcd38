// What the other scripts share. They are joined into one module. Users' text is only ever set as text.

const byId = (id) => document.getElementById(id);
const packed = JSON.parse(byId("packed").textContent);
const counts = byId("counts") && JSON.parse(byId("counts").textContent);
const slider = byId("slider");

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const grouped = (count) => count.toLocaleString("en-US");

// The index of the slider's stop. Scores are packed as such indices, so that comparing them is exact.
function level() {
  const distances = packed.levels.map((stop) => Math.abs(stop - slider.value));
  return distances.indexOf(Math.min(...distances));
}

function thresholdText() {
  const threshold = packed.levels[level()];
  return Number(threshold.toFixed(2)) === threshold ? threshold.toFixed(2) : String(threshold);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function drawn(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Makes the buttons in `holder` one stop for the Tab key, with arrow keys to move among them.
// `steps` gives, for each key, how many buttons it moves.
function moveByArrows(holder, buttonsOf, steps = { ArrowUp: -1, ArrowDown: 1 }) {
  holder.addEventListener("keydown", (event) => {
    const buttons = buttonsOf();
    const at = buttons.indexOf(event.target);
    const to = event.key in steps ? at + steps[event.key] : { Home: 0, End: buttons.length - 1 }[event.key];
    if (at < 0 || to === undefined) return;
    event.preventDefault();
    buttons[to]?.focus();
  });
  holder.addEventListener("focusin", (event) => {
    if (buttonsOf().includes(event.target)) setTabStop(buttonsOf(), event.target);
  });
}

function setTabStop(buttons, stop = buttons[0]) {
  for (const button of buttons) button.tabIndex = button === stop ? 0 : -1;
}

// Scrolls `section` to just under the slider, unless its heading and first picture are in view already.
function bringIntoView(section) {
  const covered = byId("threshold")?.offsetHeight ?? 0;
  const { top } = section.getBoundingClientRect();
  const { bottom } = (section.querySelector("figure") ?? section).getBoundingClientRect();
  if (top < covered || bottom > innerHeight) scrollBy(0, top - covered);
}
