"""Random time loops with a reduction in every step, most of which a test on it ends."""

from support.generators.time_loops import Sweeps


class StoppingSweeps(Sweeps):
    """`level` falls as a residual does, so its end is foreseen. A checksum's ends come by surprise."""

    def __init__(self, seed):
        super().__init__(seed)
        rng = self.rng
        parts = [self._update() for _ in range(rng.choice([1, 1, 1, 2, 3]))]
        test = rng.choice(
            ["level < 0.01", f"total % {rng.choice([11, 29])} == 3", "level < 0.01 or not total % 31"]
        )
        ending = rng.choice([[], ["last = a.copy()"], ["print('ends', n, b.max())"], ["a, b = b, a"]])
        head, tail, check = rng.choice(
            [
                ("for n in range(steps):", [], [f"if {test}:", *self._indented([*ending, "break"])]),
                ("for n in range(steps):", [], [f"if n > 4 and ({test}): break"]),
                ("for n in range(steps - 1, 0, -2):", [], [f"if {test}: break"]),
                ("for n in range(steps):", [], []),
                ("for n in range(steps):", [], [f"if {test}: raise ValueError(n)"]),
                (f"while not ({test}) and n < steps:", ["n += 1"], []),
                ("while True:", ["n += 1", "if n >= steps: break"], [f"if {test}: break"]),
            ]
        )
        parts.insert(
            rng.randint(0, len(parts)) if rng.random() < 0.4 else len(parts), self._reduction() + check
        )
        lines = [head, *self._indented([line for part in parts for line in part] + tail)]
        if check and head.startswith("for") and rng.random() < 0.3:
            lines += ["else:", "    weight = -1"]
        if rng.random() < 0.25:
            lines = ["for outer in range(3):", *self._indented(["n, level = 0, 1.0", *lines, "c += 1"])]
        self.cell = "\n".join(lines)

    def _update(self):
        rng = self.rng
        x, y = rng.sample("abc", 2)
        margins = [(rng.randint(0, 1), rng.randint(0, 1)) for _ in range(self.rank)]
        stencil = " + ".join(f"{k} * {self._shifted(x, margins)}" for k in (3, 5, 7))
        edge = rng.choice([[], [], [f"{self._face('{0}', 0, 0)} = {self._face('{0}', 0, 1)}"]])
        seen = rng.choice(["total ^= ({0} ^ {1}).max()", "total += ({0} - {1}).sum()"])

        def step(new, old):
            return [*(line.format(new) for line in edge), seen.format(new, old)]

        return rng.choice(
            [
                [f"old = {x}.copy()", f"{self._box(x, margins)} = {stencil}", *step(x, "old")],
                [f"{y}[...] = {x}", f"{self._box(x, margins)} = {stencil}", *step(x, y)],
                [f"{self._box(y, margins)} = {stencil}", *step(y, x), f"{x}, {y} = {y}, {x}"],
                [f"{self._box(y, margins)} = {stencil}", *step(y, x), f"{x}[...] = {y}"],
                [f"{self._box(y, margins)} = {stencil}", *step(y, x), f"{x} = {y}.copy()"],
                [
                    f"new = {x}.copy()",
                    f"{self._box('new', margins)} = {stencil}",
                    *step("new", x),
                    f"{x} = new",
                ],
                [f"new = {y} + {x}", f"{self._box('new', margins)} = {stencil}", f"{y}, {x} = {x}, new"],
                *(self._part(nested=False) for _ in range(5)),
            ]
        )

    def _reduction(self):
        rng = self.rng
        x, y = rng.sample("abc", 2)
        reduced = rng.choice([f"{x}.sum()", f"({x} - {y}).max()", f"np.count_nonzero({x} > {y})"])
        logs = [
            ["log.append((n, total))"],
            ["totals[n] = total"],
            ["totals[n] += total", "totals[0] += totals[n - 1]"],
            ["if n % 7 == 0: print(n, total)"],
            ["if total % 3 == 0: lucky = n"],
            [f"log.append({self._point(x)} + total)"],
            [f"if n % 3: total += {y}.min()"],
        ]
        lines = [f"total = total // 2 + np.uint64({reduced})", "level *= 0.9 - 0.01 * float(total % 4)"]
        return lines + [line for log in rng.sample(logs, rng.randint(0, 2)) for line in log]

    def setup(self, rng):
        steps = f"weight, steps, rng = 1, {rng.randint(5, 70)}, np.random.default_rng(0)"
        logs = "n, level, total, log, totals = 0, 1.0, np.uint64(1), [], np.zeros(steps, np.uint64)"
        return "\n".join([steps, *super().setup(rng).splitlines()[1:], logs])
