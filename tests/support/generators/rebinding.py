"""Random cells that move names between arrays."""

import random


def rebinding_cell(seed):
    """Arrays that are swapped, aliased, dropped and written, in branches and loops."""
    rng = random.Random(seed)

    def block(depth):
        for _ in range(rng.randint(1, 3) + (depth == 1)):
            x, y, z = rng.sample("abc", 3)
            simple = [f"{x}, {y} = {y}, {x}", f"{x}, {y}, {z} = {y}, {z}, {x}", f"{x} = {y} + {x}[::-1]"]
            simple += [f"{x}[1:] = {y}[:-1] + n", f"{x}[n] += 1", f"{x} -= {y}", f"{x}, {y} = {y}, {y} - {z}"]
            simple += [f"kept = {x}", f"{x} = {y}.copy()"]
            heads = [
                "if n % 2:",
                "if n == 1:",
                f"if {x}[2] > {y}[3]:",
                f"for _ in range({rng.randint(1, 3)}):",
            ]
            if depth < 3 and rng.random() < 0.35:
                yield "    " * depth + rng.choice(heads)
                yield from block(depth + 1)
            else:
                yield "    " * depth + rng.choice(simple)

    ending = [f"    if a[0] > {rng.randint(5, 60)}: break"] * (rng.random() < 0.3)
    ending += rng.choice([[], [], ["    print(n)"], ["    if n % 3 == 1: print(b[1])"]])
    return "\n".join([f"for n in range({rng.randint(3, 6)}):", *block(1), *ending])
