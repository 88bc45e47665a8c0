// Holds the period in view, which all lanes share, and lets the pointer and the keyboard change it.

const FEWEST_BINS = 32; // the limit of zooming in
// With at most COARSE_BINS in view, the page suggests a report on that period alone, which would show more detail.
// It does not if the bins are already shorter than FINE_SECONDS.
const COARSE_BINS = 512;
const FINE_SECONDS = 0.02;
const DRAG_PIXELS = 5;

const data = JSON.parse(document.getElementById("data").textContent);
const all = (selector) => [...document.querySelectorAll(selector)];
const whole = { start: data.start, end: data.end };
const binSeconds = (whole.end - whole.start) / data.bins;
let view = whole;
let scheduled = false;

const lanes = all("[data-lane]").map((element) => new Lane(element, whole, data.lanes[element.dataset.lane]));
const painters = [
  ...lanes,
  ...all("[data-axis]").map((canvas) => new Axis(canvas)),
  ...all("[data-marks]").map((element) => new Marks(element, data.marks[element.dataset.marks])),
  ...all("[data-heat]").map((element) => new HeatMap(element, whole, data.ranks, data.heatMaps[element.dataset.heat])),
];

function paint() {
  scheduled = false;
  const shaded = lanes.find((lane) => lane.element.querySelector(":checked"));
  for (const painter of painters) {
    const surface = surfaceOf(painter.canvas, view);
    if (surface) painter.paint(surface, view, shaded);
  }
  const seconds = view.end - view.start;
  const [period, hint] = all("#period, #finer");
  period.value = `${elapsed(view.start, seconds / 50)} to ${elapsed(view.end, seconds / 50)}`;
  hint.hidden = seconds > COARSE_BINS * binSeconds || binSeconds < FINE_SECONDS;
  hint.firstElementChild.textContent = `--since ${Math.max(0, Math.floor(view.start))}s --until ${Math.ceil(view.end)}s`;
}

function repaint() {
  if (!scheduled) requestAnimationFrame(paint);
  scheduled = true;
}

function show(start, end) {
  const seconds = Math.min(Math.max(end - start, FEWEST_BINS * binSeconds), whole.end - whole.start);
  const first = Math.min(Math.max((start + end - seconds) / 2, whole.start), whole.end - seconds);
  view = { start: first, end: first + seconds };
  repaint();
}

function zoom(factor, around = (view.start + view.end) / 2) {
  show(around - (around - view.start) * factor, around + (view.end - around) * factor);
}

function pan(share) {
  const seconds = share * (view.end - view.start);
  show(view.start + seconds, view.end + seconds);
}

function reset() {
  show(whole.start, whole.end);
}

function overlay(frame, className) {
  return frame.appendChild(Object.assign(document.createElement("div"), { className, hidden: true }));
}

// The cursor and its tip follow the pointer. A drag widens the cursor to the period that will be shown.
function follow(painter, frame, cursor, tip) {
  const { canvas } = painter;
  let anchor = null;
  const pointerX = (event) => Math.min(Math.max(event.clientX - canvas.getBoundingClientRect().left, 0), canvas.clientWidth);
  const timeAt = (x) => view.start + (x / canvas.clientWidth) * (view.end - view.start);
  const hide = () => {
    anchor = null;
    cursor.hidden = true;
    tip.hidden = true;
  };
  const point = (event) => {
    const box = canvas.getBoundingClientRect();
    const outer = frame.getBoundingClientRect();
    const x = pointerX(event);
    const start = timeAt(x - 1);
    const end = timeAt(x + 1);
    const indent = box.left - outer.left;
    const when = `${elapsed(timeAt(x), end - start)}, ${date(data.origin + timeAt(x))}`;
    tip.textContent = [when, ...painter.describe(start, end, (event.clientY - box.top) / box.height)].join("\n");
    cursor.hidden = false;
    tip.hidden = false;
    cursor.style.left = `${indent + Math.min(x, anchor ?? x)}px`;
    cursor.style.width = `${Math.abs(x - (anchor ?? x))}px`;
    tip.style.left = `${Math.min(indent + x + 12, outer.width - tip.offsetWidth)}px`;
    tip.style.top = `${event.clientY - outer.top + 16}px`;
  };
  const listeners = {
    pointerdown(event) {
      if (event.button) return;
      anchor = pointerX(event);
      canvas.setPointerCapture(event.pointerId);
      point(event);
    },
    pointerup(event) {
      const ends = [anchor ?? pointerX(event), pointerX(event)].sort((a, b) => a - b);
      anchor = null;
      if (ends[1] - ends[0] < DRAG_PIXELS) return;
      show(...ends.map(timeAt));
      hide();
    },
    pointerleave(event) {
      if (event.pointerType !== "touch") hide(); // after a tap, the tip stays so that it can be read
    },
    pointermove: point,
    pointercancel: hide,
    dblclick: reset,
    wheel(event) {
      if (event.ctrlKey || event.metaKey) zoom(Math.exp(event.deltaY / 200), timeAt(pointerX(event)));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / canvas.clientWidth);
      else return;
      event.preventDefault();
    },
  };
  for (const [name, listener] of Object.entries(listeners)) canvas.addEventListener(name, listener, { passive: false });
}

function onClick({ target: { dataset } }) {
  const reach = Math.max((COARSE_BINS / 4) * binSeconds, 1);
  if ("zoom" in dataset) zoom(Number(dataset.zoom));
  if ("pan" in dataset) pan(Number(dataset.pan));
  if ("reset" in dataset) reset();
  if ("moment" in dataset) show(Number(dataset.moment) - reach, Number(dataset.moment) + reach);
}

function onKey(event) {
  const keys = {
    "+": () => zoom(0.5),
    "-": () => zoom(2),
    0: reset,
    ArrowLeft: () => pan(-0.25),
    ArrowRight: () => pan(0.25),
  };
  if (!(event.key in keys) || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  event.preventDefault();
  keys[event.key]();
}

for (const frame of all(".lanes")) {
  const cursor = overlay(frame, "cursor");
  const tip = overlay(frame, "tip");
  for (const painter of painters) if (frame.contains(painter.canvas)) follow(painter, frame, cursor, tip);
  frame.addEventListener("click", onClick);
  frame.addEventListener("keydown", onKey);
  frame.addEventListener("change", repaint);
  frame.addEventListener("toggle", repaint, { capture: true });
}
addEventListener("resize", repaint);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaint);
document.documentElement.classList.add("live");
paint();
