"""A script that runs ipyparallel's controller or an engine, without the parts that local ranks never use.

python roles.py controller|engine OPTIONS...
"""

import sys


def _run_controller(options: list[str]) -> None:
    from ipyparallel.controller.app import IPController

    controller = IPController.instance()
    controller.initialize(options)
    # The hub would be sent a copy of every argument and result, and would remember every call.
    controller.hub.monitor.socket.unsubscribe(b"")
    controller.hub.monitor.socket.subscribe(b"heartmonitor")
    controller.start()


def _run_engine(options: list[str]) -> None:
    from ipyparallel.engine.app import IPEngine

    IPEngine.launch_instance(options)


if __name__ == "__main__":
    # IPython does without its debugger and completer, which are much of its time to start.
    sys.modules.update(dict.fromkeys(("debugpy", "jedi")))  # type: ignore[arg-type]
    {"controller": _run_controller, "engine": _run_engine}[sys.argv[1]](sys.argv[2:])
