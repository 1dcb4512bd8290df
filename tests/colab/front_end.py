"""Speak to a kernel as Colab's page does, with no browser."""

import contextlib
import json
import re
import sys
import time
import uuid

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

PATIENCE_SECONDS = 300
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class FrontEnd:
    def __init__(self, client):
        self._client = client
        self.widgets = {}
        """The state of each open one, by its id."""
        self.updates = []
        """What the kernel has changed in them."""

    def run(self, code, cell_id=None):
        """The outputs of a cell that must succeed."""
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": True}
        outputs = self._ask("execute_request", content, {"colab": {"cell_id": cell_id or uuid.uuid4().hex}})
        assert not (errors := ["\n".join(each["traceback"]) for each in outputs if "traceback" in each]), (
            errors
        )
        return outputs

    def value(self, expression):
        (output,) = self.run(f"print(__import__('json').dumps({expression}), flush=True)")
        return json.loads(output["text"])

    def click(self, label):
        (button,) = [key for key, state in self.widgets.items() if state.get("description") == label]
        self._tell(button, {"event": "click"})

    def wait_for_text(self, pattern):
        """Meanwhile ask for a background run's updates, as mailbox.js does."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not re.search(pattern, text := "\n".join(str(w.get("value")) for w in self.widgets.values())):
            assert time.monotonic() < deadline and "Stopped" not in text, text
            time.sleep(0.02)
            for mailbox in [key for key, state in self.widgets.items() if state.get("is_expecting")]:
                self._tell(mailbox, "any")

    def _tell(self, widget, content):
        self._ask("comm_msg", {"comm_id": widget, "data": {"method": "custom", "content": content}})

    def _ask(self, kind, content, metadata=None):
        request, outputs = self._client.session.msg(kind, content, metadata=metadata), []
        self._client.shell_channel.send(request)
        while True:
            message = self._client.get_iopub_msg(timeout=PATIENCE_SECONDS)
            body = message["content"]
            match message["msg_type"]:
                case "status" if message["parent_header"].get("msg_id") == request["msg_id"]:
                    if body["execution_state"] == "idle":
                        return outputs
                case "comm_open":
                    self.widgets[body["comm_id"]] = body["data"]["state"]
                case "comm_msg" if body["data"]["method"] == "update":
                    self.widgets[body["comm_id"]] |= body["data"]["state"]
                    self.updates.append(body["data"]["state"])
                case "comm_close":
                    del self.widgets[body["comm_id"]]
                case "stream" | "display_data" | "update_display_data" | "execute_result" | "error":
                    outputs.append(body)


@contextlib.contextmanager
def connected(python, folder, environment):
    """A new kernel of that Python, which works in that folder."""
    spec = {"argv": [str(python), "-m", "ipykernel", "-f", "{connection_file}"], "language": "python"}
    (folder / "kernels/colab").mkdir(parents=True)
    (folder / "kernels/colab/kernel.json").write_text(json.dumps(spec))
    specs = KernelSpecManager(kernel_dirs=[str(folder / "kernels")])
    manager = KernelManager(kernel_name="colab", kernel_spec_manager=specs)
    manager.start_kernel(cwd=folder, env=environment, stderr=sys.__stderr__)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE_SECONDS)
        yield FrontEnd(client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
