// The browser's half of bokeh_widget.py: one tile for each frame, each hosting a Bokeh figure.
// It follows layout.js in one module.

const ARRAY_TYPES = { float32: Float32Array, float64: Float64Array };
// Of a window's height, what a notebook's menus, tabs and status bar take. A frame has the browser's to allow for too.
const CHROME_PIXELS = { page: 132, frame: 280 };

// One copy for all boards, kept apart from any `window.Bokeh` that the user's own plots load.
function loadBokeh({ version, source }) {
  const scope = (globalThis[Symbol.for(`stencil_nb.bokeh-${version}`)] ??= {});
  if (!scope.Bokeh) new Function(source).call(scope);
  return scope.Bokeh;
}

function decode(Bokeh, value) {
  if (Array.isArray(value)) return value.map((item) => decode(Bokeh, item));
  if (value === null || typeof value !== "object") return value;
  if (value.bytes) {
    // Copied, because a message's buffer need not be aligned.
    const { buffer, byteOffset, byteLength } = value.bytes;
    const items = new ARRAY_TYPES[value.dtype](buffer.slice(byteOffset, byteOffset + byteLength));
    return Bokeh.require("core/util/ndarray").ndarray(items, value);
  }
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, decode(Bokeh, item)]));
}

function addElement(parent, className) {
  return parent.appendChild(Object.assign(document.createElement("div"), { className }));
}

const rounded = (value, digits = 6) => (Number.isNaN(value) ? "not finite" : `${+value.toPrecision(digits)}`);

// The sample that is drawn at these shares of the way across and up, with its indices in the whole array, the last first.
function pixelAt({ image: [image] }, shares, { low, high, lengths, are_reversed, is_transposed }) {
  const counts = [image.shape[1], image.shape[0]];
  const [column, row] = counts.map((count, side) => Math.max(Math.min(Math.floor(shares[side] * count), count - 1), 0));
  const indices = [column, row].map((drawn, side) => {
    const last = counts[side] - 1;
    return Math.floor(((are_reversed[side] ? last - drawn : drawn) * (lengths[side] - 1)) / last + 0.5);
  });
  // A pixel knows its share of the range to about seven digits.
  const unit = 10 ** Math.floor(Math.log10(high - low) - 5);
  const value = Math.round((low + image[row * counts[0] + column] * (high - low)) / unit) * unit;
  return { indices: is_transposed ? indices.reverse() : indices, text: rounded(value, 14) };
}

function pointAt({ x: places, y: values, index: indices }, x, { is_reduced }) {
  const nearest = places.reduce((best, place, n) => (Math.abs(place - x) < Math.abs(places[best] - x) ? n : best), 0);
  if (!is_reduced) return { indices: [indices[nearest]], text: rounded(values[nearest]) };
  const bucket = `${indices[nearest]}:${indices[nearest] + indices[2]}`;
  return { indices: [bucket], text: `${rounded(values[nearest])} to ${rounded(values[nearest + 1])}` };
}

// Room for the ticks' labels, in em. It is the same for all but narrow ranges, so that the plots keep still.
function labelRoom(low, high) {
  const digits = Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low));
  return 3.4 + (digits > 1 ? 1.7 * Math.ceil(digits / 3) : 0);
}

function save({ filename }, [contents]) {
  const href = URL.createObjectURL(new Blob([contents]));
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

class Tile {
  constructor(Bokeh, documents) {
    this.Bokeh = Bokeh;
    this.documents = documents;
    this.element = Object.assign(document.createElement("div"), { className: "stencil-tile" });
    this.caption = addElement(this.element, "stencil-caption");
    this.host = addElement(this.element, "stencil-figure");
    this.readout = addElement(this.element, "stencil-readout");
    this.host.onpointermove = (event) => this.point(event);
    this.host.onpointerleave = () => this.point(null);
  }

  point(pointer) {
    this.pointer = pointer;
    this.readout.textContent = (pointer && this.plot && this.about && this.describe(pointer)) || "";
    if (!pointer) return;
    const { left, top } = this.element.getBoundingClientRect();
    Object.assign(this.readout.style, { left: `${pointer.clientX - left + 14}px`, top: `${pointer.clientY - top + 14}px` });
  }

  describe({ clientX, clientY }) {
    const { left, top } = this.plot.el.getBoundingClientRect();
    const { bbox, x_scale } = this.plot.frame;
    if (!bbox.contains(clientX - left, clientY - top)) return "";
    const { data } = this.named("source");
    const shares = [(clientX - left - bbox.left) / bbox.width, (bbox.bottom - clientY + top) / bbox.height];
    const element = this.figure === "image" ? pixelAt(data, shares, this.about) : pointAt(data, x_scale.invert(clientX - left), this.about);
    const name = element.indices.reduce((label, index) => label.replace(/\{\}(?!.*\{\})/, index), this.about.label);
    return `${name} = ${element.text}`;
  }

  named(name) {
    return this.plot.model.document.get_model_by_name(name);
  }

  async draw({ caption, figure, models, readout, aspect, keys }) {
    this.about = readout;
    this.aspect = aspect;
    this.caption.replaceChildren();
    for (const [text, color] of [[caption, ""], ...keys]) {
      Object.assign(addElement(this.caption, color ? "stencil-key" : "stencil-title"), { textContent: text, title: text }).style.color = color;
    }
    if (figure !== this.figure) {
      this.clear();
      this.figure = figure;
      this.element.dataset.figure = figure ?? "none";
      this.element.style.width = "";
      if (figure) {
        const views = await this.Bokeh.embed.embed_item(JSON.parse(this.documents[figure]), this.host);
        this.views = views;
        this.plot = views.roots[0];
      }
    }
    for (const [name, attributes] of Object.entries(models)) this.named(name).setv(decode(this.Bokeh, attributes));
    this.point(this.pointer);
  }

  get sides() {
    const bar = this.named("colour_bar");
    const { start, end } = this.named("y");
    const hasLongLabels = bar && (end - start < 0.1 || Math.max(-start, end) >= 1000);
    return { left: labelRoom(start, end) + (hasLongLabels ? 2.6 : 1.2), right: bar ? labelRoom(bar.low, bar.high) + 2.3 : 1.8 };
  }

  // `width` and `height` are those of the area inside the axes, in em.
  fit({ width, height, isStrip }, { em, color, fontFamily }) {
    const { left, right } = this.sides;
    const pixels = (length) => Math.max(Math.floor(length * em), 1);
    const text = (part) => ({ [`${part}_text_font_size`]: `${em}px`, [`${part}_text_color`]: color, [`${part}_text_font`]: fontFamily });
    const ticks = (length, apart) => ({ desired_num_ticks: Math.min(Math.max(Math.floor(length / apart), 2), 8) });
    this.element.style.width = `${pixels(width) + pixels(left) + pixels(right)}px`;
    const settings = {
      figure: {
        frame_width: pixels(width),
        frame_height: pixels(height),
        min_border_left: pixels(left),
        min_border_right: pixels(right),
        min_border_top: pixels(MARGIN.top),
        min_border_bottom: pixels(isStrip ? MARGIN.stripBottom : MARGIN.bottom),
      },
      x_axis: { ...text("major_label"), ...text("axis_label"), ...(this.figure === "throughput" && { axis_label: isStrip ? null : "step" }) },
      y_axis: { ...text("major_label"), ...text("axis_label") },
      x_ticks: ticks(width, 6),
      y_ticks: ticks(height, 4),
      bar: text("major_label"),
      bar_ticks: ticks(height, 4),
      arrow: { line_width: Math.max(Math.sqrt(width * height) * em * 0.0035, 1.2) },
      arrow_edge: { line_width: Math.max(Math.sqrt(width * height) * em * 0.0035, 1.2) + 2 },
    };
    if (this.settings === JSON.stringify(settings)) return;
    this.settings = JSON.stringify(settings);
    for (const [name, attributes] of Object.entries(settings)) this.named(name)?.setv(attributes);
    this.plot.invalidate_layout();
  }

  clear() {
    if (!this.plot) return;
    const { documents } = this.Bokeh;
    const doc = this.plot.model.document;
    this.views.clear();
    doc.clear();
    documents.splice(documents.indexOf(doc), 1);
    this.plot = this.views = this.settings = undefined;
  }
}

function windowHeight() {
  // A frame, as on Colab, grows with what it holds.
  return window === window.top ? innerHeight - CHROME_PIXELS.page : outerHeight - CHROME_PIXELS.frame;
}

function render({ model, el }) {
  const Bokeh = loadBokeh(model.get("bokehjs"));
  const messages = addElement(el, "stencil-messages");
  const board = addElement(el, "stencil-board");
  const grid = addElement(board, "stencil-fields");
  const tiles = [];
  let work = Promise.resolve();
  let waiting = false;
  let hasNewFrames = true;
  let disposed = false;

  // The frames of a cell that blocks come by the clock. Drawing only the newest keeps a slow browser from falling behind.
  function requestDraw() {
    if (waiting) return;
    waiting = true;
    work = work.then(drawNewest).catch(console.error);
  }

  async function drawNewest() {
    await new Promise(requestAnimationFrame);
    const frames = hasNewFrames ? model.get("frames") : [];
    waiting = hasNewFrames = false;
    for (const [index, frame] of frames.entries()) {
      if (disposed) return;
      const tile = (tiles[index] ??= new Tile(Bokeh, model.get("documents")));
      const parent = { throughput: board, image: grid, curve: grid }[frame.figure] ?? messages;
      const next = tiles.slice(index + 1).find((later) => later.element.parentNode === parent);
      if (tile.element.parentNode !== parent) parent.insertBefore(tile.element, next?.element ?? null);
      await tile.draw(frame);
    }
    if (!disposed && tiles.length && board.clientWidth) layOut();
  }

  function layOut() {
    const panel = el.closest(".stencil-panel") ?? el;
    const { fontSize, color, fontFamily } = getComputedStyle(board);
    const look = { em: parseFloat(fontSize), color, fontFamily };
    const isFullScreen = document.fullscreenElement === panel;
    const controls = board.getBoundingClientRect().top - panel.getBoundingClientRect().top + panel.scrollTop;
    const height = (isFullScreen ? panel.clientHeight - look.em / 2 : windowHeight()) - controls;
    const margins = ({ sides }) => sides.left + sides.right;
    const fields = tiles.slice(0, -1).filter((tile) => tile.plot);
    const shapes = fields.map((tile) => ({ aspect: model.get("stretches") ? null : tile.aspect, margins: margins(tile) }));
    const plan = arrange(shapes, (board.clientWidth - 1) / look.em, Math.max(height / look.em, LEAST.height + AROUND));
    fields.forEach((tile, index) => tile.fit(plan.grid.sizes[index], look));
    grid.style.width = `${plan.grid.width * look.em}px`;

    const [last, { width, height: room, isStrip }] = [tiles.at(-1), plan.throughput];
    board.classList.toggle("stencil-stacked", isStrip);
    last.element.style.width = `${Math.floor(width * look.em)}px`;
    const around = last.caption.offsetHeight / look.em + MARGIN.top + (isStrip ? MARGIN.stripBottom : MARGIN.bottom);
    last.fit({ width: width - margins(last), height: Math.max(room - around, LEAST.strip), isStrip }, look);
  }

  function onFrames() {
    hasNewFrames = true;
    requestDraw();
  }

  // Its size can change, and so can the theme, also while the board is out of sight and has no style.
  const watchers = [new ResizeObserver(requestDraw), new IntersectionObserver(requestDraw), new MutationObserver(requestDraw)];
  watchers[0].observe(el);
  watchers[1].observe(el);
  for (const root of [document.documentElement, document.body]) watchers[2].observe(root, { attributes: true });
  addEventListener("resize", requestDraw);
  addEventListener("fullscreenchange", requestDraw);
  model.on("change:frames", onFrames);
  model.on("change:stretches", requestDraw);
  requestDraw();

  return () => {
    disposed = true;
    watchers.forEach((watcher) => watcher.disconnect());
    removeEventListener("resize", requestDraw);
    removeEventListener("fullscreenchange", requestDraw);
    model.off("change:frames", onFrames);
    model.off("change:stretches", requestDraw);
    work.then(() => tiles.forEach((tile) => tile.clear()));
  };
}

export default { initialize: ({ model }) => void model.on("msg:custom", save), render };
