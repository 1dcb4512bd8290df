// The browser's half of bokeh_widget.py: one tile for each frame, each hosting a Bokeh figure.

const ARRAY_TYPES = { float32: Float32Array, float64: Float64Array };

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

// The sample that is drawn at a place, with its indices in the whole array, the last first.
function pixelAt({ image: [image], width: [width], height: [height] }, x, y, { low, high }) {
  const [rows, columns] = image.shape;
  const drawn = (place, length, count) => Math.max(Math.min(Math.floor(((place + 0.5) / length) * count), count - 1), 0);
  const index = (place, length, count) => Math.floor((place * (length - 1)) / (count - 1) + 0.5);
  const [row, column] = [drawn(y, height, rows), drawn(x, width, columns)];
  // A pixel knows its share of the range to about seven digits.
  const unit = 10 ** Math.floor(Math.log10(high - low) - 5);
  const value = Math.round((low + image[row * columns + column] * (high - low)) / unit) * unit;
  return { indices: [index(column, width, columns), index(row, height, rows)], text: rounded(value, 14) };
}

function pointAt({ x: indices, y: values }, x, { is_reduced }) {
  if (!is_reduced) return { indices: [Math.round(x)], text: rounded(values[Math.round(x)]) };
  const width = indices[2];
  const least = Math.min(2 * Math.floor(x / width), values.length - 2);
  return { indices: [`${indices[least]}:${indices[least] + width}`], text: `${rounded(values[least])} to ${rounded(values[least + 1])}` };
}

function save({ filename }, [contents]) {
  const href = URL.createObjectURL(new Blob([contents]));
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

class Tile {
  constructor(Bokeh, documents, parent) {
    this.Bokeh = Bokeh;
    this.documents = documents;
    this.element = addElement(parent, "stencil-tile");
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
    const { bbox, x_scale, y_scale } = this.plot.frame;
    if (!bbox.contains(clientX - left, clientY - top)) return "";
    const { data } = this.plot.model.document.get_model_by_name("source");
    const x = x_scale.invert(clientX - left);
    const element = this.figure === "image" ? pixelAt(data, x, y_scale.invert(clientY - top), this.about) : pointAt(data, x, this.about);
    const name = element.indices.reduce((label, index) => label.replace(/\{\}(?!.*\{\})/, index), this.about.label);
    return `${name} = ${element.text}`;
  }

  async draw({ caption, figure, models, readout }) {
    this.about = readout;
    this.caption.textContent = caption;
    if (figure !== this.figure) {
      this.clear();
      this.figure = figure;
      this.element.dataset.figure = figure ?? "none";
      if (figure) {
        const views = await this.Bokeh.embed.embed_item(JSON.parse(this.documents[figure]), this.host);
        this.views = views;
        this.plot = views.roots[0];
      }
    }
    for (const [name, attributes] of Object.entries(models)) {
      this.plot.model.document.get_model_by_name(name).setv(decode(this.Bokeh, attributes));
    }
    this.point(this.pointer);
  }

  clear() {
    if (!this.plot) return;
    const { documents } = this.Bokeh;
    const doc = this.plot.model.document;
    this.views.clear();
    doc.clear();
    documents.splice(documents.indexOf(doc), 1);
    this.plot = this.views = undefined;
  }
}

function render({ model, el }) {
  const Bokeh = loadBokeh(model.get("bokehjs"));
  const row = addElement(el, "stencil-board");
  const tiles = [];
  let work = Promise.resolve();
  let waiting = false;
  let disposed = false;

  // A cell that blocks hears no acknowledgement, so its frames come by the clock. Drawing only the newest
  // keeps a slow browser from falling behind.
  function requestDraw() {
    if (waiting) return;
    waiting = true;
    work = work.then(drawNewest).catch(console.error);
  }

  async function drawNewest() {
    await new Promise(requestAnimationFrame);
    waiting = false;
    for (const [index, frame] of model.get("frames").entries()) {
      if (disposed) return;
      tiles[index] ??= new Tile(Bokeh, model.get("documents"), row);
      await tiles[index].draw(frame);
    }
    if (model.get("answers")) model.send("drawn");
  }

  // The figures take their text colour from CSS, but only when they paint.
  const themeWatcher = new MutationObserver(() => tiles.forEach((tile) => tile.plot?.request_repaint()));
  themeWatcher.observe(document.body, { attributeFilter: ["data-jp-theme-name", "class"] });

  model.on("change:frames", requestDraw);
  requestDraw();

  return () => {
    disposed = true;
    model.off("change:frames", requestDraw);
    themeWatcher.disconnect();
    work.then(() => tiles.forEach((tile) => tile.clear()));
  };
}

export default { initialize: ({ model }) => void model.on("msg:custom", save), render };
