// The button that gives its panel the whole screen. A browser allows that only in answer to a click.

const ICON = '<svg viewBox="0 0 16 16" aria-hidden="true"><path d="M1 6V1h5M10 1h5v5M15 10v5h-5M6 15H1v-5"/></svg>';

function render({ el }) {
  const button = el.appendChild(document.createElement("button"));
  const panel = () => el.closest(".stencil-panel");
  const isFull = () => Boolean(document.fullscreenElement) && document.fullscreenElement === panel();
  const label = () => (button.innerHTML = `${ICON}${isFull() ? "Exit full screen" : "Full screen"}`);
  button.className = "jupyter-button";
  button.disabled = !document.fullscreenEnabled;
  button.title = button.disabled ? "This page does not let its outputs take the whole screen" : "";
  button.onclick = () => (isFull() ? document.exitFullscreen() : panel().requestFullscreen());
  addEventListener("fullscreenchange", label);
  label();
  return () => removeEventListener("fullscreenchange", label);
}

export default { render };
