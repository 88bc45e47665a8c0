// One class for each kind of lane. Each can `paint` the period in view, and `describe` a place in it.
// A view is { start, end } in seconds. NaN is a gap, and is never painted.

const FONT = "11px system-ui, sans-serif";
const RINGED_CELLS = 8; // a heat map's longest wait gets a ring if it fills at most this many cells

function unpack(text, Type) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return new Type(bytes.buffer);
}

function colourOf(element, name = "own") {
  return getComputedStyle(element).getPropertyValue(`--${name}`).trim();
}

// Clears the canvas and returns its drawing context, measured in CSS pixels. Returns null while its group is folded.
function surfaceOf(canvas, view) {
  const { clientWidth: width, clientHeight: height } = canvas;
  if (!width || canvas.closest("details:not([open])")) return null;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(canvas.width / width, canvas.height / height);
  pen.font = FONT;
  pen.textBaseline = "top";
  return { pen, width, height, x: (seconds) => ((seconds - view.start) / (view.end - view.start)) * width };
}

// Draws outlined text, which stays legible on any background.
function caption(pen, text, x, y) {
  Object.assign(pen, { globalAlpha: 1, lineWidth: 3, lineJoin: "round" });
  pen.strokeStyle = colourOf(document.body, "paper");
  pen.fillStyle = colourOf(document.body, "dim");
  pen.strokeText(text, x, y);
  pen.fillText(text, x, y);
}

function ticksOf(view, width) {
  const apart = roundUpTime(((view.end - view.start) * 90) / width);
  const first = Math.ceil(view.start / apart);
  const count = Math.floor(view.end / apart) - first + 1;
  return { apart, times: Array.from({ length: count }, (_, index) => (first + index) * apart) };
}

// The bins of the whole period that `start` to `end` touches: the first, and the one after the last.
function binsIn(whole, bins, start, end) {
  const place = (seconds) => ((seconds - whole.start) / (whole.end - whole.start)) * bins;
  const first = Math.min(bins - 1, Math.max(0, Math.floor(place(start))));
  return [first, Math.min(bins, Math.max(first + 1, Math.ceil(place(end))))];
}

// The range of bins for each column of pixels.
function binsByColumn(whole, bins, view, width) {
  const each = (view.end - view.start) / width;
  const startOf = (column) => view.start + column * each;
  return Array.from({ length: width }, (_, column) => binsIn(whole, bins, startOf(column), startOf(column + 1)));
}

class Line {
  constructor(whole, { bins, first, low, high }) {
    const starts = unpack(first, Uint16Array);
    const expand = (runs) => {
      const values = new Float32Array(bins);
      unpack(runs, Float32Array).forEach((value, run) => values.fill(value, starts[run], starts[run + 1]));
      return values;
    };
    Object.assign(this, { whole, bins, low: expand(low), high: expand(high) });
  }

  // The extremes and the mean of some bins, or null if all are gaps.
  over([first, beyond]) {
    let low = Infinity;
    let high = -Infinity;
    let sum = 0;
    for (let bin = first; bin < beyond; bin++) {
      if (Number.isNaN(this.high[bin])) continue;
      low = Math.min(low, this.low[bin]);
      high = Math.max(high, this.high[bin]);
      sum += this.high[bin];
    }
    return low <= high ? { low, high, mean: sum / (beyond - first) } : null;
  }

  columns(view, width) {
    return binsByColumn(this.whole, this.bins, view, width).map((bins) => this.over(bins));
  }
}

class Axis {
  constructor(canvas) {
    this.canvas = canvas;
  }

  paint({ pen, width, height, x }, view) {
    const { apart, times } = ticksOf(view, width);
    pen.fillStyle = colourOf(this.canvas, "dim");
    for (const seconds of times) {
      const text = elapsed(seconds, apart);
      pen.fillRect(Math.round(x(seconds)), height - 16, 1, 16);
      if (x(seconds) + 4 + pen.measureText(text).width < width) pen.fillText(text, x(seconds) + 4, height - 15);
    }
  }

  describe() {
    return [];
  }
}

class Lane {
  constructor(element, whole, { unit, ofEvents, lines }) {
    Object.assign(this, { element, unit, ofEvents, canvas: element.querySelector("canvas") });
    this.isFinding = element.classList.contains("finding");
    this.names = [...element.querySelectorAll(".key li:not(.scale)")].map((item) => item.textContent.trim());
    this.lines = lines.map((line) => new Line(whole, line));
  }

  // `shaded` is the lane of the selected finding, which is shaded behind the other lanes.
  paint(surface, view, shaded) {
    if (this.isFinding) return this.shade(surface, view, 1);
    const { pen, width, height, x } = surface;
    shaded?.shade(surface, view, 0.17);
    pen.globalAlpha = 1;
    pen.fillStyle = colourOf(this.element, "rule");
    for (const seconds of ticksOf(view, width).times) pen.fillRect(Math.round(x(seconds)), 0, 1, height);

    const lines = this.lines.map((line) => line.columns(view, width));
    const known = lines.flat().filter(Boolean);
    const scale = this.element.querySelector(".scale");
    scale.textContent = "nothing in view";
    if (!known.length) return;
    const bottom = known.reduce((least, { low }) => Math.min(least, low), 0);
    const top = known.reduce((most, { high }) => Math.max(most, high), 0);
    const y = (value) => height - 1 - ((value - bottom) / (top - bottom || 1)) * (height - 3);
    for (const [index, columns] of [...lines.entries()].reverse()) {
      pen.fillStyle = colourOf(this.element, `line${index}`);
      columns.forEach((column, left) => {
        if (!column) return;
        const high = y(column.high);
        const before = y((columns[left - 1] ?? column).high);
        pen.globalAlpha = this.ofEvents ? 0.8 : 0.3;
        pen.fillRect(left, high, 1, y(this.ofEvents ? 0 : column.low) - high);
        pen.globalAlpha = 1;
        pen.fillRect(left, Math.min(high, before) - 0.75, 1, Math.abs(high - before) + 1.5);
      });
    }
    scale.textContent = `${bottom ? inUnit(bottom, this.unit) : 0} to ${inUnit(top, this.unit)}`;
  }

  // The place in view that lost most is the darkest, so one short stall in a long job still shows.
  shade({ pen, width, height }, view, strength) {
    const means = this.lines[0].columns(view, width).map((column) => column?.mean ?? 0);
    const most = Math.max(...means);
    pen.fillStyle = colourOf(this.element);
    means.forEach((mean, left) => {
      pen.globalAlpha = most ? (strength * mean) / most : 0;
      pen.fillRect(left, 0, 1, height);
    });
  }

  describe(start, end) {
    return this.lines.map((line, index) => {
      const found = line.over(binsIn(line.whole, line.bins, start, end));
      if (this.isFinding) return `${inUnit(found?.mean ?? 0, this.unit)} of this time lost`;
      let summary = this.ofEvents ? "none" : "no data";
      if (found) {
        const values = new Set([found.low, found.high].map((value) => inUnit(value, this.unit)));
        summary = [...values].join(" to ");
      }
      return this.names[index] ? `${this.names[index]}: ${summary}` : summary;
    });
  }
}

class Marks {
  constructor(element, rows) {
    Object.assign(this, { rows, canvas: element.querySelector("canvas") });
  }

  paint({ pen, width, height, x }) {
    const each = height / this.rows.length;
    const own = colourOf(this.canvas);
    const ink = colourOf(this.canvas, "ink");
    this.rows.forEach((marks, row) => {
      for (const { start, end, name } of marks) {
        const left = Math.max(x(start), 0);
        const right = Math.min(x(end), width);
        if (right < left) continue;
        pen.save();
        pen.beginPath();
        pen.rect(left, row * each + 1, Math.max(right - left - 1, 2), each - 2);
        Object.assign(pen, { fillStyle: own, globalAlpha: right - left < 6 ? 1 : 0.3 });
        pen.fill();
        pen.clip();
        Object.assign(pen, { fillStyle: ink, globalAlpha: 1 });
        if (right - left > 14) pen.fillText(name, left + 4, row * each + 5);
        pen.restore();
      }
    });
  }

  describe(start, end, down) {
    const marks = this.rows[Math.floor(down * this.rows.length)] ?? [];
    const mark = marks.find((mark) => mark.start <= end && mark.end >= start);
    return mark ? [mark.name, `for ${duration(mark.end - mark.start)}`, mark.details].filter(Boolean) : [];
  }
}

class HeatMap {
  constructor(element, whole, ranks, { bins, levels, seconds, usual, notable }) {
    Object.assign(this, { element, whole, ranks, bins, seconds, usual, notable, canvas: element.querySelector("canvas") });
    this.levels = unpack(levels, Uint8Array);
  }

  highest(row, [first, beyond]) {
    let level = 0;
    for (let bin = first; bin < beyond; bin++) level = Math.max(level, this.levels[row * this.bins + bin]);
    return level;
  }

  // A pixel for each level, from the palest for what is usual to the strongest for `top`. Level 0 is a gap, and stays clear.
  palette(top) {
    const stops = [0, 1, 2, 3].map((stop) => colourOf(this.element, `heat${stop}`));
    const channel = (stop, index) => parseInt(stops[stop].slice(1 + 2 * index, 3 + 2 * index), 16);
    const pixels = this.seconds.flatMap((seconds, level) => {
      const place = 3 * Math.min(1, Math.max(0, seconds - this.usual) / (top - this.usual || 1));
      const stop = Math.min(2, Math.floor(place));
      const mixed = (index) => channel(stop, index) * (stop + 1 - place) + channel(stop + 1, index) * (place - stop);
      return [mixed(0), mixed(1), mixed(2), level ? 255 : 0];
    });
    return new Uint32Array(new Uint8ClampedArray(pixels).buffer);
  }

  paint({ pen, width, height }, view) {
    const rows = this.ranks.length;
    const columns = binsByColumn(this.whole, this.bins, view, width);
    const cells = new Uint8Array(rows * width);
    let worst = 0;
    for (let cell = 0; cell < cells.length; cell++) {
      cells[cell] = this.highest(Math.floor(cell / width), columns[cell % width]);
      if (cells[cell] > cells[worst]) worst = cell;
    }
    const top = Math.max(this.seconds[cells[worst]], this.notable);
    const palette = this.palette(top);
    const pixels = new Uint32Array(cells).map((level) => palette[level]);
    const sheet = new OffscreenCanvas(width, rows);
    sheet.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width), 0, 0);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(sheet, 0, 0, width, height);
    this.element.querySelector("output").value = duration(top);

    const each = height / rows;
    const stride = each >= 14 ? 1 : 2 ** Math.ceil(Math.log2(40 / each));
    for (let row = 0; row < rows; row += stride) caption(pen, `rank ${this.ranks[row]}`, 3, row * each + 3);
    if (top === this.notable || cells.filter((level) => level === cells[worst]).length > RINGED_CELLS) return;
    Object.assign(pen, { strokeStyle: colourOf(this.element, "ink"), lineWidth: 1.5 });
    pen.beginPath();
    pen.arc((worst % width) + 0.5, (Math.floor(worst / width) + 0.5) * each, 7, 0, 2 * Math.PI);
    pen.stroke();
  }

  describe(start, end, down) {
    const row = Math.min(this.ranks.length - 1, Math.max(0, Math.floor(down * this.ranks.length)));
    const level = this.highest(row, binsIn(this.whole, this.bins, start, end));
    return [`rank ${this.ranks[row]}: ${level ? `about ${duration(this.seconds[level])}` : "no data"}`];
  }
}
