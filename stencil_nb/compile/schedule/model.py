from stencil_nb.compile.schedule.zones import Tiling, most_parts


def rank_tilings(wave, threads, wishes):
    depth = 1 if wave.obstacle else wishes.depth or 1
    while not most_parts(wave, 0, depth):
        depth -= 1
    wide = len(wave.lines) > 1 and most_parts(wave, 1, depth)
    a, b = wishes.split or (threads, 1)
    a = min(a, threads, most_parts(wave, 0, depth))
    b = min(b, threads // a, wide or 1)
    chunk = 0 if wave.stages[0].is_blocked else 1 if wishes.chunk is None else wishes.chunk
    return [Tiling(depth, (wishes.tile or 0) if wide else 0, chunk, (a, b))]
