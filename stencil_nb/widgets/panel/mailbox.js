// The browser's half of mailbox.py. It asks whether or not the panel is on screen.

const PAUSE_MILLISECONDS = 40;
// No answer comes while another cell runs, and one can be lost with the connection.
const PATIENCE_MILLISECONDS = 5000;

function initialize({ model }) {
  let timer;

  function askAfter(milliseconds) {
    clearTimeout(timer);
    if (model.get("is_expecting")) timer = setTimeout(ask, milliseconds);
  }

  function ask() {
    model.send("any"); // It throws once the kernel has gone, which ends the asking.
    askAfter(PATIENCE_MILLISECONDS);
  }

  model.on("msg:custom", () => askAfter(PAUSE_MILLISECONDS));
  model.on("change:is_expecting", () => askAfter(0));
  askAfter(0);
  return () => clearTimeout(timer);
}

export default { initialize, render() {} };
