"""Stands for MPI between ranks that are threads, and counts the bytes. They share one dictionary, `post`."""

import collections
import itertools
import queue
import types


class Communicator:
    """As in MPI, two ranks' sends and receives match in order, and a send may wait for its receive."""

    def __init__(self, rank, size, post):
        self.rank, self.size, self.post = rank, size, post
        self.numbers = collections.defaultdict(itertools.count)
        self.received, self.largest = dict.fromkeys(range(size), 0), 0

    def _next(self, sender, receiver):
        number = next(self.numbers[sender, receiver])
        return self.post.setdefault((sender, receiver, number), (queue.SimpleQueue(), queue.SimpleQueue()))

    def Isend(self, data, peer, tag):
        letter, receipt = self._next(self.rank, peer)
        letter.put(data)
        return types.SimpleNamespace(Test=lambda: receipt.get(timeout=20))

    def Irecv(self, data, peer, tag):
        letter, receipt = self._next(peer, self.rank)
        self.received[peer] += data.nbytes
        self.largest = max(self.largest, data.nbytes)

        def wait():
            sent = letter.get(timeout=20)
            assert sent.shape == data.shape
            data[...] = sent
            receipt.put(True)
            return True

        return types.SimpleNamespace(Test=wait)
