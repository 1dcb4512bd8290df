"""Random time loops that also log, print and draw, and that may end early or by an exception."""

from support.generators.time_loops import Sweeps


class LoggedSweeps(Sweeps):
    """A draw after the loop, however that ends, shows where each generator stands."""

    def __init__(self, seed):
        super().__init__(seed)
        lines = ["try:", *self._indented(self.cell.splitlines()), "finally:"]
        self.cell = "\n".join([*lines, "    after = rng.random(), old.randn()"])

    def setup(self, rng):
        more = "old, log, other, table, slots = np.random.RandomState(1), [], [np.uint32(3)], {}, [0] * 12"
        return f"{super().setup(rng)}\n{more}"

    def _part(self, nested):
        lines = super()._part(nested)
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            places = [k for k, line in enumerate(lines) if not line.startswith((" ", "else"))]
            at = self.rng.choice([*places, len(lines)])
            lines[at:at] = self._guarded(self._ending() if self.rng.random() < 0.2 else self._effect())
        return lines

    def _guarded(self, lines):
        rng = self.rng
        if rng.random() < 0.6:
            return lines
        test = rng.choice(["n % 3 == 1", "len(log) % 2", f"{self._point('a')} % 3 == 0", "old.rand() < 0.5"])
        otherwise = ["else:", *self._indented(self._effect())] if rng.random() < 0.3 else []
        return [f"if {test}:", *self._indented(lines), *otherwise]

    def _effect(self):
        rng = self.rng
        x, y = rng.sample("abc", 2)
        number = rng.choice(["n", self._point(x), f"{x}.max()", f"int({self._point(x)}) / 8", "rng.random()"])
        array = rng.choice([f"{x}.copy()", f"{x} + {y}", f"{self._face(x, 0, 3)} * np.ones(1, np.uint32)"])
        return rng.choice(
            [
                [f"log.append({number})"],
                [f"log.append((n, {number}, {array}))"],
                [f"log.extend([{number}, n])"],
                [f"other.append({self._point(x)})", f"{y} += other[-2]"],
                [f"table[n % 4] = {rng.choice([number, array])}"],
                [f"slots[n] = {number}"],
                [f"print(f'{{n:3d}} {{{number}}}', len(log))"],
                [f"{x} += rng.integers(9, size={x}.shape, dtype=np.uint32)"],
                [f"{self._point(x)} += np.uint32(old.randint(5))"],
                [f"{x} += np.uint32(rng.random() * 9) * (old.rand({x}.shape[-1]) < 0.5)"],
                ["for k in range(1, 3):", f"    {x} += k * np.roll({y}, k, -1)", f"    log.append({number})"],
            ]
        )

    def _ending(self):
        test = self.rng.choice([f"n == {self.rng.randint(0, 12)}", f"{self._point('b')} % 7 == 0"])
        jump = self.rng.choice(["break", "break", "continue", "raise ValueError(n)", "pulse[n + 99] = 0"])
        return [f"if {test}: {jump}"]
