"""Random NumPy programs for the property test. One seed gives one structure, at any grid size."""

import random

DTYPES = ["float64"] * 5 + ["float32"] * 3 + ["int64", "int32", "uint8"]
MARGIN = 3


class Generator:
    may_fall_back = False
    """Whether the program has something that is documented to be left to NumPy."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rank = rng.choice([1, 1, 2, 2, 2, 3])
        self.fields = ["a", "b", "c"][: rng.randint(2, 3)]
        common = rng.choice(DTYPES)
        self.dtypes = {name: common if rng.random() < 0.75 else rng.choice(DTYPES) for name in self.fields}
        self.helpers = []
        self.names = 0
        self.counters = []
        self.temporaries = {}
        self.scalars = ["s", "k"]
        self.layouts = [self.layout(name) for name in self.fields]
        self.cell = "\n".join(self.top_level()) + "\n"

    def setup(self, shape):
        lines = [
            f"shape = {tuple(shape[: self.rank])}",
            "rng = np.random.default_rng(1)",
            "s, k, t, log = 0.375, 2, 0.0, []",
        ]
        lines.append(
            "def make(shape, dtype): return (9 * rng.random(shape) - (dtype[0] != 'u') * 3).astype(dtype)"
        )
        lines.append("import math\ntable, where = make(40, 'float64'), np.array([3, 0, -2, 0])")
        return "\n".join([*lines, *self.layouts, *self.helpers, ""])

    def layout(self, name):
        rng, dtype = self.rng, repr(self.dtypes[name])
        kind = rng.choice(["plain"] * 6 + ["transposed", "reversed", "stepped", "alias", "shifted"])
        if kind in ("alias", "shifted") and name != "a":
            self.dtypes[name] = self.dtypes["a"]
            if kind == "alias":
                return f"{name} = a"
            one, other = (", ".join(rng.choice(["1:", ":-1"]) for _ in range(self.rank)) for _ in range(2))
            base = f"base = make([n + 1 for n in shape], {self.dtypes['a']!r})"
            return f"{base}; a, {name} = base[{one}], base[{other}]"
        return f"{name} = " + {
            "transposed": f"make(shape[::-1], {dtype}).T",
            "reversed": f"make(shape, {dtype})[::-1]",
            "stepped": f"make((*shape[:-1], 2 * shape[-1]), {dtype})[..., ::2]",
        }.get(kind, f"make(shape, {dtype})")

    def fresh(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def region(self):
        """For each axis: how much is trimmed and by which step, or None for a single index."""
        choices = [(0, 1)] * 3 + [(1, 1)] * 2 + [(2, 1)] * 4 + [(3, 1), (2, 2), (1, 2), None]
        return tuple(self.rng.choice(choices) for _ in range(self.rank))

    def key(self, region):
        rng, parts = self.rng, []
        for axis in region:
            if axis is None:
                parts.append(rng.choice(["0", "1", "-1", "-2", "3", *(f"{n} % 4" for n in self.counters)]))
                continue
            trim, step = axis
            low = rng.randint(0, trim)
            high = trim - low
            if step == 1 and rng.random() < 0.07:
                parts.append(f"{-high - 1}:{low - 1 if low else ''}:-1")
            else:
                parts.append(f"{low or ''}:{-high or ''}{':2' * (step == 2)}")
        return ", ".join(parts)

    def scalar(self):
        rng = self.rng
        choices = [
            "0.25",
            "0.3",
            "2",
            "3",
            "np.float32(0.7)",
            "np.float64(0.1)",
            *self.scalars,
            *self.counters,
        ]
        choices += [f"table[{n}]" for n in self.counters] + ["t", "(t + s)"]
        return rng.choice(choices)

    def operand(self, region):
        rng, field = self.rng, self.rng.choice(self.fields)
        known = [name for name, shape in self.temporaries.items() if shape == region]
        wholes = [name for name, shape in self.temporaries.items() if shape == ((0, 1),) * self.rank]
        roll = rng.random()
        if known and roll < 0.3:
            return rng.choice(known)
        if wholes and roll < 0.5:
            field = rng.choice(wholes)
        elif roll > 0.88:
            shift = rng.choice(["1", "-1", "2", "-7", "k", *self.counters])
            axis = rng.choice([*map(str, range(self.rank)), "-1", "None"])
            field = f"np.roll({field}, {shift}, {axis})"
        elif roll > 0.84 and self.rank > 1 and None not in region:
            return f"{field}[0, {self.key(region[1:])}]"
        elif roll > 0.8 and region[0] == (1, 1):
            return f"np.diff({field}, axis=0)[{self.key(((0, 1), *region[1:]))}]"
        return f"{field}[{self.key(region)}]"

    def expression(self, region, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.15:
            return self.operand(region)
        x, y = self.expression(region, depth - 1), self.expression(region, depth - 1)
        forms = [f"({x} + {y})", f"({x} - {y})"] * 3 + [f"({self.scalar()} * {x})"] * 3
        forms += [
            f"({x} * {y} % 5)",
            f"({x} // 3)",
            f"np.maximum({x}, {y})",
            f"np.minimum({x}, {self.scalar()})",
        ]
        forms += [
            f"np.where({x} > {y}, {x}, {self.scalar()})",
            f"np.abs({x})",
            f"({x} / 4)",
            f"({x} * ({y} < 2))",
        ]
        return rng.choice(forms)

    def write(self):
        rng, region, field = self.rng, self.region(), self.rng.choice(self.fields)
        value = self.scalar() if rng.random() < 0.1 else self.expression(region, rng.randint(0, 2))
        if self.dtypes[field].startswith("float"):
            return [f"{field}[{self.key(region)}] {rng.choice(['=', '=', '+=', '-='])} {value}"]
        return [f"{field}[{self.key(region)}] = np.abs({value}) % 100"]

    def temporary(self):
        rng, name = self.rng, self.fresh("w")
        if rng.random() < 0.35:
            region, value = ((0, 1),) * self.rank, f"{rng.choice(self.fields)}.copy()"
        else:
            region = self.region()
            value = self.expression(region, rng.randint(0, 2))
        self.temporaries[name] = region
        return [f"{name} = {value}"]

    def update_temporary(self):
        if not self.temporaries:
            return self.temporary()
        name, region = self.rng.choice(list(self.temporaries.items()))
        return [self.rng.choice([f"{name} *= 2", f"{name} = {name} + {self.operand(region)}"])]

    def rebind(self):
        rng = self.rng
        x, y = rng.sample(self.fields, 2)
        if self.dtypes[x] != self.dtypes[y]:
            return self.write()
        fresh = f"{x} = np.minimum({x}, {y}) + 1"
        return [rng.choice([f"{x}, {y} = {y}, {x}"] * 4 + [fresh] * 2 + [f"{x} = {y}", f"{x} = {y}.copy()"])]

    def reduction(self):
        x = self.operand(((self.rng.randint(0, 2), 1),) * self.rank)
        return self.rng.choice([f"{x}.max()", f"np.min({x})", f"({x} > 1).sum()", f"np.abs({x}).max()"])

    def bookkeeping(self):
        rng = self.rng
        if rng.random() < 0.4:
            return [
                rng.choice(
                    [
                        "t += 0.125",
                        "k = (k + 1) % 5",
                        "s = -s",
                        "t = t * s + 1",
                        *(f"k = {n}" for n in self.counters),
                    ]
                )
            ]
        name = self.fresh("r")
        line = f"{name} = {self.reduction()}"
        self.scalars.append(name)
        return [line]

    def side_exit(self):
        field = self.rng.choice([*self.fields, *self.temporaries])
        return [
            self.rng.choice(
                [f"log.append({field})", f"log.append({field}.copy())", f"print(k, {field}.max())"]
            )
        ]

    def condition(self):
        choices = [f"{self.reduction()} > {self.rng.choice([0, 3, 6])}", "s > 0", "k < 2 and t < 1"]
        return self.rng.choice(choices + [f"{n} % {self.rng.randint(2, 3)} == 1" for n in self.counters] * 2)

    def nested(self, header, count, depth, counter=None):
        saved = dict(self.temporaries), list(self.scalars), list(self.counters)
        self.counters += [counter] if counter else []
        lines = [header, *(f"    {line}" for line in self.block(count, depth + 1))]
        self.temporaries, self.scalars, self.counters = saved
        return lines

    def branch(self, depth):
        rng = self.rng
        if self.counters and rng.random() < 0.3:
            return [f"if {self.condition()}:", f"    {rng.choice(['break', 'continue'])}"]
        lines = self.nested(f"if {self.condition()}:", rng.randint(1, 2), depth)
        return lines + (self.nested("else:", 1, depth) if rng.random() < 0.4 else [])

    def loop(self, depth, count):
        rng, counter = self.rng, self.fresh("n")
        iterations = rng.choice([0, 1, 2, 3, 3, 4, 5, 6])
        if rng.random() < 0.75:
            span = rng.choice(
                [f"{iterations}", f"1, {iterations + 1}", f"{2 * iterations}, 0, -2", *self.counters[-1:]]
            )
            return self.nested(f"for {counter} in range({span}):", count, depth, counter)
        test = f"{counter} < {iterations}" + rng.choice(["", f" and {self.reduction()} < 500"])
        header, *body = self.nested(f"while {test}:", count, depth, counter)
        return [f"{counter} = 0", header, f"    {counter} += 1", *body]

    def call(self, depth):
        name, fields = self.fresh("helper"), ", ".join(self.fields)
        saved = self.temporaries, self.scalars, self.counters
        self.temporaries, self.scalars, self.counters = {}, ["s", "k"], []
        body = self.block(self.rng.randint(1, 3), depth + 1)
        if self.rng.random() < 0.3:
            body.insert(0, f"if {self.condition() if not self.temporaries else 's > 0'}: return {fields}")
        self.temporaries, self.scalars, self.counters = saved
        self.helpers.append(
            "\n    ".join([f"def {name}({fields}):", "global s, k, t", *body, f"return {fields}"])
        )
        return [f"{fields} = {name}({fields})" if self.rng.random() < 0.7 else f"{name}({fields})"]

    def masked_write(self):
        rng, region = self.rng, ((0, 1),) * self.rank
        field, other = rng.choice(self.fields), rng.choice(self.fields)
        name, mask = self.fresh("m"), f"{self.operand(region)} > {rng.choice(['0', '2', 's', '99'])}"
        lines, mask = ([f"{name} = {mask}"], name) if rng.random() < 0.6 else ([], mask)
        value = rng.choice(
            ["1", f"np.abs({other}[{mask}]) % 7", f"{field}[{mask}] // 2", f"({other}[{mask}] > 1).sum() % 9"]
        )
        forms = [f"{field}[{mask}] = {value}"] * 3 + [
            f"{field}[{mask}] += 1",
            f"{self.fresh('p')} = {other}[{mask}] * 2",
        ]
        return [*lines, rng.choice(forms)]

    def indirect(self):
        rng, (field, other) = self.rng, self.rng.choices(self.fields, k=2)
        line = f"{other}[{', '.join([':4', *['1'] * (self.rank - 1)])}]"
        picks = [
            "[0, 2, -1, 2]",
            "where",
            f"(np.abs({line}) % 4).astype(int)",
            *(f"where + {n} % 2" for n in self.counters),
        ]
        one, two = rng.choices(picks, k=2)
        return [rng.choice([f"{field}[{one}] = np.abs({other}[{two}]) % 50", f"{field}[..., {one}] += 1"])]

    def along_axis(self):
        rng, (field, other) = self.rng, self.rng.choices(self.fields, k=2)
        axis = rng.randrange(self.rank)
        value = rng.choice(
            [f"{other}.max({axis}, keepdims=True)", f"({other} > 1).sum({axis}, keepdims=True)"]
        )
        widths = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in range(self.rank)]
        inner = ", ".join(f":shape[{k}]" for k in range(self.rank))
        mode = rng.choice(["constant", "edge", "wrap", "reflect", "symmetric"])
        padded = f"np.pad({other}, {widths}, {mode!r})[{inner}]"
        joined = f"np.concatenate([{other}[2:], {field}[:2]])"
        reshaped = f"{other}.reshape(-1)[::-1].reshape(shape)"
        return [f"{field}[...] = np.abs({rng.choice([value, value, padded, joined, reshaped])}) % 9"]

    def index_loops(self):
        """Loops over some of the axes. The others are sliced whole, or up to a counter."""
        rng, lines, counters = self.rng, [], {}
        for axis in rng.sample(range(self.rank), rng.choice([1, self.rank, self.rank])):
            counters[axis], n = self.fresh("i"), f"shape[{axis}]"
            span = rng.choice([f"1, {n} - 1"] * 3 + [f"{n} - 1", f"{n} - 2, 0, -1", f"1, {n} - 1, 2"])
            lines.append(f"{'    ' * len(lines)}for {counters[axis]} in range({span}):")
        first = next(iter(counters.values()))
        rest = rng.choice([":", ":", f":{first}", f"{first}:"])
        is_scalar, known = len(counters) == self.rank, []

        def element(shifted=True, field=None):
            def position(axis):
                i = counters[axis]
                moved = [f"{i} - 1", f"{i} + 1", f"({i} + 2) % shape[{axis}]", "0", f"-{i}"]
                return rng.choice(moved) if shifted and rng.random() < 0.3 else i

            key = ", ".join(position(axis) if axis in counters else rest for axis in range(self.rank))
            return f"{field or rng.choice(self.fields)}[{key}]"

        def value():
            x, y = (rng.choice([element(), element(), *known]) for _ in range(2))
            forms = [f"{x} + {y}", f"0.5 * {x} - {y}", f"{x} * {first} % 7", x]
            scalar_forms = [
                f"max(float({x}), 0)",
                f"math.sqrt(abs({x}) + 0.5)",
                f"({x} if {y} > 1 else {x} * 2)",
            ]
            return rng.choice(forms + (scalar_forms if is_scalar else []))

        def store():
            return f"{element(rng.random() < 0.2)} = abs({value()}) % 50"

        body = []
        for _ in range(rng.randint(1, 3)):
            test = rng.choice([f"{first} % 2", f"{first} > 2", *[f"{element()} > 2"] * 2 * is_scalar])
            kind, name = rng.randrange(8), self.fresh("x")
            if kind == 0:
                body += [f"if {test}:", f"    {rng.choice([store(), store(), 'continue'])}"]
            elif kind == 1 and is_scalar:
                body += [
                    f"if {test}:",
                    f"    {name} = 1.0 * float({value()})",
                    "else:",
                    f"    {name} = np.float64(2)",
                ]
                known.append(name)
            elif kind == 2:
                body.append(f"{name} = {value()}")
                known.append(name)
            elif kind == 3 and is_scalar:
                body.append(rng.choice([f"t = max(t, float({element()}))", f"t += float({element()}) / 64"]))
            else:
                body.append(store())
        return lines + ["    " * len(lines) + line for line in [*body, store()]]

    def block(self, count, depth):
        kinds = (
            [self.write] * 10
            + [self.temporary] * 4
            + [self.rebind, self.bookkeeping] * 2
            + [self.update_temporary]
        )
        kinds += [self.masked_write, self.indirect, self.along_axis] + [self.index_loops] * 3
        if depth < 3:
            kinds += [lambda: self.branch(depth)] * 2
            kinds += [lambda: self.loop(depth, self.rng.randint(1, 3)), lambda: self.call(depth)]
        if self.rng.random() < 0.3:
            kinds.append(self.side_exit)
        return [line for _ in range(count) for line in self.rng.choice(kinds)()]

    def top_level(self):
        rng = self.rng
        return (
            self.block(rng.randint(0, 1), 2)
            + self.loop(0, rng.randint(2, 6))
            + self.block(rng.randint(0, 1), 2)
        )
