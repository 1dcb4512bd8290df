// The browser's half of slider.py. Values are only ever text here: the kernel reads them, and says what it made of them.

function add(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function render({ model, el }) {
  const name = model.get("variable");
  el.classList.add("stencil-slider");
  add(el, "span", { className: "stencil-variable", textContent: name });
  const thumb = add(el, "input", { type: "range", ariaLabel: `Slide ${name}` });
  const box = add(el, "input", { type: "text", ariaLabel: name, spellcheck: false, title: "Type any value, and press Enter" });
  const label = add(el, "label", { title: "A logarithmic range" });
  const log = add(label, "input", { type: "checkbox" });
  label.append("log");
  const refusal = add(el, "span", { className: "stencil-refusal", role: "alert" });
  for (const input of [thumb, box, log]) input.dataset.lmSuppressShortcuts = "true"; // Or JupyterLab takes the arrow keys.
  let token = null; // Of the request that has yet to be answered.
  let draggedTo = null; // Where the thumb has gone since.
  let isTyping = false;

  function request(content) {
    token = `${Math.random()}`;
    draggedTo = null;
    el.classList.add("stencil-waiting");
    model.send({ ...content, token });
  }

  function write(text) {
    box.value = thumb.ariaValueText = text;
    box.style.width = `${Math.max(text.length, 8) + 2}ch`;
  }

  function show() {
    if (token && model.get("answered") !== token) return;
    if (draggedTo !== null) return request({ text: draggedTo });
    const [stops, text] = [model.get("stops"), model.get("text")];
    token = null;
    el.classList.remove("stencil-waiting");
    thumb.disabled = box.disabled = log.disabled = !stops.length;
    thumb.max = Math.max(stops.length - 1, 0);
    thumb.value = stops.indexOf(text);
    if (!isTyping) write(text);
    log.checked = model.get("is_logarithmic");
    label.style.display = model.get("can_be_logarithmic") ? "" : "none";
    refusal.textContent = model.get("refusal") || model.get("note");
  }

  thumb.oninput = () => {
    draggedTo = model.get("stops")[thumb.value];
    write(draggedTo);
    if (!token) request({ text: draggedTo });
  };
  // The last value goes at once, so that it is ahead of a click on Step.
  thumb.onchange = () => draggedTo !== null && request({ text: draggedTo });
  box.oninput = () => (isTyping = true);
  box.onblur = () => {
    if (isTyping) request({ text: box.value });
    isTyping = false;
  };
  box.onkeydown = ({ key }) => {
    if (key === "Enter") box.onblur();
    if (key !== "Escape") return;
    isTyping = false;
    show();
  };
  log.onchange = () => request({ is_logarithmic: log.checked });

  const events = "change:text change:stops change:is_logarithmic change:refusal change:note change:answered";
  model.on(events, show);
  show();
  return () => model.off(events, show);
}

export default { render };
