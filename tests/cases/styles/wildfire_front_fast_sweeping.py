"""Arrival times of a fire front by fast sweeping in four orders, then the steepest path back to ignition."""

import math

import numpy

ROWS, COLS, FAR = 14, 23, 1.0e6
fuel = numpy.random.default_rng(309).integers(1, 4, (ROWS, COLS))
fuel[3:11, 12] = 0  # a fire break
spread_rate = numpy.array([0.0, 0.6, 1.0, 1.7])
arrival = numpy.full((ROWS, COLS), FAR)
arrival[6, 3] = 0.0


def sweep(t, speed, row_order, col_order):
    changed = False
    for i in row_order:
        for j in col_order:
            if speed[i, j] == 0:
                continue
            a = min(t[i - 1, j] if i > 0 else FAR, t[i + 1, j] if i < ROWS - 1 else FAR)
            b = min(t[i, max(j - 1, 0)], t[i, min(j + 1, COLS - 1)])
            s = 1 / speed[i, j]
            if a > b:
                a, b = b, a
            if math.fabs(a - b) >= s:
                trial = a + s
            else:
                trial = (a + b + math.sqrt(2 * s * s - (a - b) * (a - b))) / 2
            if trial < t[i, j] - 1e-9:
                t[i, j] = trial
                changed = True
    return changed


# %% stencil strict
speed = spread_rate[fuel]
down, right = range(ROWS), range(COLS)
orders = [(down, right), (down[::-1], right), (down[::-1], right[::-1]), (down, right[::-1])]
for rounds in range(1, 20):
    moved = [sweep(arrival, speed, *order) for order in orders]
    if not any(moved):
        break

i, j = 7, 20
route = [(i, j)]
while arrival[i, j] > 0:
    best = (i, j)
    for di, dj in [(-1, 0), (1, 0), (0, -1), (0, 1)]:
        if 0 <= i + di < ROWS and 0 <= j + dj < COLS and arrival[i + di, j + dj] < arrival[best]:
            best = (i + di, j + dj)
    i, j = best
    route.append(best)
arrival[arrival >= FAR] = numpy.nan
print(rounds, "rounds;", len(route), "cells on the route; village reached at %.2f" % arrival[7, 20])
