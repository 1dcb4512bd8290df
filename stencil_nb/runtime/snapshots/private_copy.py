"""A copy of all that a cell can reach, which it can run on while the notebook goes on."""

import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from stencil_nb.compile.capture.state.aliasing import is_cupy
from stencil_nb.compile.capture.state.environment import MISSING, store
from stencil_nb.compile.capture.state.ownership import mapped_twice
from stencil_nb.runtime.reach.reachable import Reach
from stencil_nb.runtime.reach.sharing import is_mapped_for_writing
from stencil_nb.runtime.snapshots.copying import Copier
from stencil_nb.runtime.snapshots.elements import write_changes
from stencil_nb.runtime.snapshots.merging import changed_keys, is_unchanged, merged, merged_dict
from stencil_nb.runtime.snapshots.pages import bytes_in_use
from stencil_nb.runtime.snapshots.snapshot import Contents, Snapshot, contents_of, mask_of, put_back

MOST_MAPPED_BYTES = 1 << 30
"""A file is mapped because it need not fit in memory, so one with more data than this is not copied."""


class CannotIsolate(ValueError):
    def __init__(self, obstacle: str, advice: str) -> None:
        super().__init__(
            f"the panel runs on its own copy of the variables, and {obstacle}. {advice}, or use --live alone."
        )
        self.obstacle, self.advice = obstacle, advice


def _check_mappings(reach: Reach) -> None:
    paths, values = zip(*reach.found.values(), strict=True) if reach.found else ((), ())
    for one, other in sorted(mapped_twice(values)):
        obstacle = f"{paths[one]} and {paths[other]} may be two mappings of the same memory"
        raise CannotIsolate(obstacle, "Take both from one mapping")
    for path, value in reach.found.values():
        if is_mapped_for_writing(value) and (size := bytes_in_use(np.asarray(value))) > MOST_MAPPED_BYTES:
            raise CannotIsolate(
                f"{path} maps {size / 2**30:,.1f} GiB for writing, which is too much to copy",
                'Map it with mode="r", or give the cell only the slice that it writes',
            )


class PrivateCopy:
    def __init__(
        self,
        code: types.CodeType,
        namespace: dict[str, Any],
        also: Iterable[str] = (),
        shares_foreign: bool = False,
    ) -> None:
        """Other libraries' objects are refused, unless the copy is to share them with the notebook."""
        reach, advice = Reach(code, namespace, also), "Make it inside the cell"
        for path, value in {} if shares_foreign else reach.foreign.items():
            raise CannotIsolate(f"cannot copy {path}, which is of type {type(value).__qualname__}", advice)
        _check_mappings(reach)
        try:
            self._code, copier = code, Copier(reach)
            self.namespace = copier.scope(namespace)
            for _, value in reach.found.values():  # Some only an import leads to.
                copier.of(value)
        except TypeError as error:
            raise CannotIsolate(str(error), advice) from None
        except MemoryError:
            advice = "Give the cell smaller arrays"
            raise CannotIsolate("there is not enough memory for that", advice) from None
        originals = [value for _, value in reach.found.values()]
        originals += [scope for scope, _ in reach.scopes.values()]
        self._pairs = {id(copier[id(v)]): (copier[id(v)], v) for v in originals if id(v) in copier}
        """By the `id` of each copy: it, and its original."""
        self._copied = copier.blocks, copier.originals
        """These keep the memory on both sides alive."""
        blocks = zip(*self._copied, strict=True)
        self._blocks = [(at, at + high - low, low, arrays[0]) for (low, high, at, _), arrays in blocks]
        modules = (v for _, v in reach.found.values() if isinstance(v, types.ModuleType))
        self._modules = {module.__name__: copier[id(module)] for module in modules}
        self.start = Snapshot(self.reach())
        self._last: dict[int, Any] = {}
        """By the `id` of a copy or a scope: what it held when it was last written back."""
        self._originals_held = {
            key: contents_of(original)
            for key, (value, original) in self._pairs.items()
            if key in self.start.contents and not (isinstance(value, np.ndarray) or is_cupy(value))
        }
        """The same for the originals, which tells whether the notebook has changed them since."""

    def reach(self) -> Reach:
        """Of the copies, where an import would otherwise lead to the originals."""
        return Reach(self._code, self.namespace, self.namespace, self._modules)

    def reset(self) -> None:
        self.start.restore()
        for key, (_, original) in self._pairs.items():
            if is_mapped_for_writing(original):  # The next write-back must not undo what has reached it.
                self._last.pop(key, None)

    def write_back(self) -> None:
        """Give the notebook's own objects and names all that the run has changed, and leave the rest."""
        reach = self.reach()
        known = ((key, original) for key, (_, original) in self._pairs.items())
        back = Copier(reach, known, self._blocks, copies_files=False)
        back.update((id(value), value) for value in (MISSING, *reach.foreign.values()))
        for key, (value, start) in self.start.contents.items():
            if key in self._pairs and (now := contents_of(value)):
                earlier = [start, self._last[key]] if key in self._last else [start]
                write = self._write_object if key in self._originals_held else _write_array
                write(self._pairs[key], now, earlier, back)
                self._last[key] = now
        for key, (scope, names) in self.start.scopes.items():
            for name in changed_keys(scope, [names, self._last.get(key, names)]):
                if name != "__builtins__":
                    store(self._pairs[key][1], name, back.of(scope.get(name, MISSING)))
            self._last[key] = dict(scope)

    @property
    def has_mapped_arrays(self) -> bool:
        return any(is_mapped_for_writing(original) for _, original in self._pairs.values())

    def _write_object(
        self, pair: tuple[Any, Any], now: Contents, earlier: list[Contents], back: Copier
    ) -> None:
        value, original = pair
        if all(is_unchanged(value, now, each) for each in earlier):
            return
        own, held = contents_of(original), self._originals_held[id(value)]
        assert own is not None
        if held and is_unchanged(original, own, held):
            put_back(original, back.of(now))
            self._originals_held[id(value)] = contents_of(original)
        else:
            put_back(original, merged(value, own, now, earlier, back.of))
            self._originals_held[id(value)] = None  # From now on it holds changes of the notebook's.


def _write_array(pair: tuple[Any, Any], now: Contents, earlier: list[Contents], back: Copier) -> None:
    _, original = pair
    for elements, _ in earlier:
        if is_cupy(original):
            merging = original.get()
            write_changes(merging, now[0].get(), elements.get())
            original[...] = sys.modules["cupy"].asarray(merging)
        elif elements.dtype == object:
            for index in np.ndindex(elements.shape):
                if now[0][index] is not elements[index]:
                    np.asarray(original)[index] = back.of(now[0][index])
        else:
            write_changes(np.asarray(original), now[0], elements)
    if masks := merged_dict(mask_of(original), now[1], [mask for _, mask in earlier], back.of):
        vars(original).update(masks)
