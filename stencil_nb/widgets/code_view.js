// The browser's half of code_view.py.

function render({ model, el }) {
  // A view that is not on screen yet cannot scroll, so wait until the listing has a size.
  const whenLaidOut = new ResizeObserver(([{ target: listing }]) => {
    if (!listing.clientHeight) return;
    const { lineHeight, paddingTop } = getComputedStyle(listing);
    const line = model.get("top_line");
    listing.scrollTop = line && line * parseFloat(lineHeight) + parseFloat(paddingTop);
    whenLaidOut.disconnect();
  });

  function show() {
    whenLaidOut.disconnect();
    el.innerHTML = model.get("html");
    if (el.firstChild) whenLaidOut.observe(el.firstChild);
  }

  model.on("change:html", show);
  show();
  return () => whenLaidOut.disconnect();
}

export default { render };
