// The browser's half of code_view.py.

function add(parent, tag, className, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

function render({ model, el }) {
  const panes = add(el, "div", "stencil-panes");
  const source = add(panes, "div", "stencil-source");
  const generated = add(panes, "div", "stencil-generated");
  const notes = add(el, "div", "stencil-notes");
  let chosen = null;

  function highlight() {
    const line = model.get("lines")[chosen];
    const became = new Set(line?.became);
    [...source.querySelectorAll("button")].forEach((row, index) => row.setAttribute("aria-pressed", index === chosen));
    const rows = [...generated.querySelectorAll("pre > div")];
    rows.forEach((row, index) => row.classList.toggle("stencil-became", became.has(index)));
    if (became.size) generated.firstChild.scrollTop = rows[line.became[0]].offsetTop - 8;
  }

  // A view that is not on screen yet cannot scroll, so wait until the listing has a size.
  const whenLaidOut = new ResizeObserver(([{ target }]) => {
    if (!target.clientHeight) return;
    highlight();
    whenLaidOut.disconnect();
  });

  function show() {
    const lines = model.get("lines");
    source.replaceChildren();
    lines.forEach((line, index) => {
      if (line.helper && !lines[index - 1].helper) add(source, "div", "stencil-helpers", "From helpers");
      const row = add(source, "button", line.numpy ? "stencil-in-numpy" : line.became.length ? "stencil-compiled" : "");
      add(row, "span", "stencil-number", line.number);
      row.append(line.text);
      row.onclick = () => {
        chosen = index;
        highlight();
      };
    });
    // At first, the line that is indented furthest: there the arithmetic is.
    if (!lines[chosen]?.became.length) {
      const depth = (line) => (line.became.length ? line.text.search(/\S/) : -1);
      chosen = lines.reduce((best, line, index) => (depth(line) > depth(lines[best]) ? index : best), 0);
    }
    generated.innerHTML = model.get("html");
    const listing = generated.firstChild;
    if (listing) listing.innerHTML = listing.innerHTML.replace(/(.*)\n/g, (_, row) => `<div>${row || " "}</div>`);
    notes.replaceChildren();
    for (const [kind, text] of model.get("notes")) add(notes, "div", `stencil-note-${kind}`, text);
    whenLaidOut.disconnect();
    if (listing) whenLaidOut.observe(listing);
  }

  const events = "change:html change:lines change:notes";
  model.on(events, show);
  show();
  return () => {
    model.off(events, show);
    whenLaidOut.disconnect();
  };
}

export default { render };
