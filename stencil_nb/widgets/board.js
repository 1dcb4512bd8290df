// The browser's half of board.py: one tile for each frame, each hosting a Bokeh figure.

const ARRAY_TYPES = { uint8: Uint8Array, float64: Float64Array };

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

class Tile {
  constructor(Bokeh, documents, parent) {
    this.Bokeh = Bokeh;
    this.documents = documents;
    this.element = addElement(parent, "stencil-tile");
    this.caption = addElement(this.element, "stencil-caption");
    this.host = addElement(this.element, "stencil-figure");
  }

  async draw({ caption, figure, models }) {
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

  // A running cell hears no acknowledgement, so frames come by the clock. Drawing only the newest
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

export default { render };
