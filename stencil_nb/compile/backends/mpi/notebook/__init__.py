"""The ranks as a device, which a notebook drives through ipyparallel. A call passes down these files:

- `executable.py` is the back end's face: it scatters arrays, runs batches of iterations and gathers results.
- `link.py` queues commands, and `server.py` carries them out on each rank. `fields.py` serves live frames.
- `cluster.py` keeps one MPI world between cells, and replaces a world that has failed.
- `engines.py` sends `messages.py`'s requests to ipyparallel's engines. `launcher.py` starts local engines,
  with `engine_main.py` and `watchdog.py`. `attached.py` joins a cluster that the user has started.
"""
