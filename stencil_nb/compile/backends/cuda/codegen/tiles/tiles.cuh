// What the kernel of a pass stands on. A grid has planes, rows and columns, and a tile moves through the planes.
// Cells near a tile's sides go stale, a few with each step. They may hold anything, since none is stored.
#define FOR_CELLS(Patch, r, c) \
    _Pragma("unroll") for (int r = 0; r < Patch::ROWS; r++) _Pragma("unroll") for (int c = 0; c < Patch::COLUMNS; c++)

namespace tiles {
constexpr int LANES = 32;

struct Range {
    Index first, last;

    DEVICE bool has(Index index) const { return index >= first && index < last; }
    DEVICE bool holds(Range other) const { return first <= other.first && other.last <= last; }
    DEVICE bool meets(Range other) const { return first < other.last && other.first < last; }
    DEVICE Range within(Range other) const { return {np::maximum(first, other.first), np::minimum(last, other.last)}; }
    DEVICE Range with(Range other) const {
        return first < last ? Range{np::minimum(first, other.first), np::maximum(last, other.last)} : other;
    }
};

// The turns from `first` to `last`, and as many more as fill their last group. Those store nothing.
DEVICE Range in_groups(Index first, Index last, int size) { return {first, last + (size - (last - first) % size) % size}; }

struct Box {
    Range planes, rows, columns;
};

// Some of a thread's cells in one plane, a bit for each. Testing a bit is far cheaper than testing a box.
template <int COLUMNS> struct Mask {
    unsigned bits;

    DEVICE bool operator()(int r, int c) const { return bits >> (r * COLUMNS + c) & 1; }
    DEVICE Mask operator&(Mask other) const { return {bits & other.bits}; }
    DEVICE Mask operator~() const { return {~bits}; }
    DEVICE Mask when(bool condition) const { return {condition ? bits : 0}; }
};

// An array, indexed by the cells of the grid.
template <class T> struct Field {
    T* memory;
    Index strides[3];
    Box box;

    DEVICE T* address(Index i, Index j, Index k) const {
#ifndef STENCIL_EMULATED
        __builtin_assume(__isGlobal(memory));
#endif
        const Index planes = i - box.planes.first, rows = j - box.rows.first, columns = k - box.columns.first;
        return memory + (planes * strides[0] + rows * strides[1] + columns * strides[2]);
    }
};

// One axis of a tile: the cells that it owns, and where its window begins.
template <int BELOW, int ABOVE, bool IS_PERIODIC> struct Side {
    static constexpr bool WRAPS = IS_PERIODIC;
    Index length, begin;
    Range owned;

    // The last tile is moved back to its full width, so that it holds what a boundary condition reads.
    DEVICE Side(Index length, Index number, Index width, Index least_width)
        : length(length), owned{number * width, np::minimum(number * width + width, length)} {
        begin = np::maximum<Index>(np::minimum(owned.first, length - least_width), 0) - BELOW;
    }
    DEVICE Index wrapped(Index index) const {
        return !IS_PERIODIC ? index : index < 0 ? index + length : index < length ? index : index - length;
    }
    DEVICE bool may_meet(Range cells, int size) const {
        const Range window = {begin, begin + size};
        return window.meets(cells) || (IS_PERIODIC && !Range{0, length}.holds(window));
    }
};

// A thread's cells in one plane.
template <class T, int R, int C> struct Patch {
    static constexpr int ROWS = R, COLUMNS = C;
    T cells[R][C];

    DEVICE T& operator()(int r, int c) { return cells[r][c]; }
    DEVICE T operator()(int r, int c) const { return cells[r][c]; }
};

// A value's last few planes, by their age in turns. All indices are constants, so they stay in registers.
template <class P, int LENGTH> struct Queue {
    P planes[LENGTH] = {};

    DEVICE P& operator[](int age) { return planes[age]; }
    DEVICE void push(P newest) {
#pragma unroll
        for (int age = LENGTH - 1; age > 0; age--) planes[age] = planes[age - 1];
        planes[0] = newest;
    }
};

template <class T> DEVICE T from_lane(T value, int lane) {
    if constexpr (np::is_float<T>) return __shfl_sync(~0u, value, lane);
    else if constexpr (__is_class(T)) return {from_lane(value.real, lane), from_lane(value.imag, lane)};
    else if constexpr (sizeof(T) == 8) return T(__shfl_sync(~0u, (long long)value, lane));
    else return T(__shfl_sync(~0u, int(value), lane));
}

// The shuffle shows the compiler that a warp's lanes all branch alike on it.
DEVICE int warp_in_block() { return from_lane(int(threadIdx.x / LANES), 0); }

// Rounded down, unlike C's.
DEVICE constexpr int quotient(int a, int b) { return (a - (a < 0 ? b - 1 : 0)) / b; }
DEVICE constexpr int modulo(int a, int b) { return a - quotient(a, b) * b; }

// Each thread has R by C cells. A warp's lanes lie side by side, and the tile's WARPS one below the other.
template <int R, int C, int WARPS, class Planes, class Rows, class Columns> struct Tile {
    static constexpr int ROWS = R, COLUMNS = C, HEIGHT = R * WARPS, WIDTH = C * LANES;
    template <class T> using Cells = Patch<T, R, C>;
    typedef Mask<C> Some;
    Planes planes;
    Rows rows;
    Columns columns;

    static DEVICE int lane() { return threadIdx.x % LANES; }
    static DEVICE int warp() { return WARPS > 1 ? threadIdx.x / LANES : 0; }
    DEVICE Index row(int r) const { return rows.begin + warp() * R + r; }
    DEVICE Index column(int c) const { return columns.begin + lane() * C + c; }
    DEVICE Some owned() const {
        Some mask = {};
        FOR_CELLS(Tile, r, c) mask.bits |= unsigned(rows.owned.has(row(r)) && columns.owned.has(column(c))) << (r * C + c);
        return mask;
    }
    // The cells that lie in a box's rows and columns, taking one in so many of each.
    DEVICE Some within(Box box, Index row_step = 1, Index column_step = 1) const {
        Some mask = {};
        FOR_CELLS(Tile, r, c) {
            const Index j = rows.wrapped(row(r)), k = columns.wrapped(column(c));
            const bool is_met = (j - box.rows.first) % row_step == 0 && (k - box.columns.first) % column_step == 0;
            mask.bits |= unsigned(box.rows.has(j) && box.columns.has(k) && is_met) << (r * C + c);
        }
        return mask;
    }
    DEVICE bool may_meet(Box box) const { return rows.may_meet(box.rows, HEIGHT) && columns.may_meet(box.columns, WIDTH); }

    // The *plain* planes need no tests: there the window lies within every bulk stage, and meets no other.
    DEVICE void keep_within(Range& plain, Box box) const {
        const bool fits = box.rows.holds({rows.begin, rows.begin + HEIGHT})
                       && box.columns.holds({columns.begin, columns.begin + WIDTH});
        plain = plain.within(fits ? box.planes : Range{0, 0});
    }
    DEVICE void keep_clear_of(Range& plain, Box box) const {
        if (!may_meet(box) || !plain.meets(box.planes)) return;
        if (box.planes.first - plain.first > plain.last - box.planes.last) plain.last = box.planes.first;
        else plain.first = box.planes.last;
    }

    // A row's cells lie at fixed distances from its first, unless the row may wrap round.
    template <bool IS_PLAIN, class T> DEVICE T* address(const Field<T>& field, Index i, int r, int c) const {
        if (!IS_PLAIN && Columns::WRAPS) return field.address(i, rows.wrapped(row(r)), columns.wrapped(column(c)));
        return field.address(i, IS_PLAIN ? row(r) : rows.wrapped(row(r)), column(0)) + c * field.strides[2];
    }
    // Call `take` with each of a plane's cells that the field has. `cells` says which of them it has in any plane.
    template <bool IS_PLAIN, class T, class Take>
    DEVICE void each_of(const Field<T>& field, Some cells, Index plane, Take take) const {
        const Index i = IS_PLAIN ? plane : planes.wrapped(plane);
        const Some present = cells.when(field.box.planes.has(i));
        FOR_CELLS(Tile, r, c) if (IS_PLAIN || present(r, c)) take(r, c, address<IS_PLAIN>(field, i, r, c));
    }
    template <bool IS_PLAIN, class T>
    DEVICE Cells<T> load(const Field<const T>& field, Some cells, Index plane) const {
        Cells<T> patch = {};
        each_of<IS_PLAIN>(field, cells, plane, [&](int r, int c, const T* at) { patch(r, c) = grid::element(at); });
        return patch;
    }
    // `cells` are those that the tile owns and the field has.
    template <class T> DEVICE void store(const Field<T>& field, Some cells, Index i, const Cells<T>& patch) const {
        const Some stored = cells.when(planes.owned.within(field.box.planes).has(i));
        T* const corner = address<true>(field, i, 0, 0);
        FOR_CELLS(Tile, r, c) if (stored(r, c)) grid::element(corner + r * field.strides[1] + c * field.strides[2]) = patch(r, c);
    }

    // The cells that lie DOWN rows and RIGHT columns away. Other lanes' come by shuffles, so all lanes must call it.
    template <int DOWN, int RIGHT, class T, class Rims = int>
    static DEVICE Cells<T> beside(const Cells<T>& own, Rims rims = {}, Index turn = 0) {
        Cells<T> patch;
        FOR_CELLS(Tile, r, c) {
            const int warps = quotient(r + DOWN, R), lanes = quotient(c + RIGHT, C);
            const int row = modulo(r + DOWN, R), column = modulo(c + RIGHT, C), other = (lane() + lanes) & (LANES - 1);
            if constexpr (DOWN != 0) {
                if (warps) {
                    patch(r, c) = rims.at(turn, np::minimum(np::maximum(warp() + warps, 0), WARPS - 1), row, column, other);
                    continue;
                }
            }
            patch(r, c) = lanes ? from_lane(own(row, column), other) : own(row, column);
        }
        return patch;
    }
};

// Each warp's FIRST and LAST rows of a value, for other warps to read in the next few turns.
template <class T, class Tile, int FIRST, int LAST, int COPIES> struct Rims {
    static constexpr int R = Tile::ROWS, KEPT = FIRST + LAST < R ? FIRST + LAST : R;
    int offset;

    DEVICE T& at(Index turn, int warp, int r, int c, int lane) const {
        const int row = (int(turn & (COPIES - 1)) * (Tile::HEIGHT / R) + warp) * KEPT + (r < FIRST ? r : r - (R - KEPT));
        return grid::shared_element((T*)(grid::shared_memory() + offset) + (row * Tile::COLUMNS + c) * LANES + lane);
    }
    template <class P> DEVICE void publish(Index turn, const P& patch) const {
        FOR_CELLS(Tile, r, c) {
            if (r < FIRST || r >= R - LAST) at(turn, Tile::warp(), r, c, Tile::lane()) = patch(r, c);
        }
    }
};

// The planes of a field on their way from memory. A block's WARPS each have their cells in each slot.
template <class T, class Tile, int WARPS> struct Ring {
    static constexpr int R = Tile::ROWS, C = Tile::COLUMNS;
    int offset;

    DEVICE T* at(int slot, int row, int c, int lane) const {
        return (T*)(grid::shared_memory() + offset) + ((slot * WARPS * R + row) * C + c) * LANES + lane;
    }
    static DEVICE void copy(T* shared, const T* global) {
        if constexpr (sizeof(T) >= 4) grid::copy_async(shared, global);
        else grid::shared_element(shared) = grid::element(global);
    }
    // A thread fetches its own cells, and so needs no barrier to read them.
    template <bool IS_PLAIN>
    DEVICE void fetch(int slot, const Tile& tile, const Field<const T>& field, typename Tile::Some cells, Index plane) const {
        tile.template each_of<IS_PLAIN>(field, cells, plane, [&](int r, int c, const T* global) {
            copy(at(slot, threadIdx.x / LANES * R + r, c, tile.lane()), global);
        });
    }
    // The LOADERS, which follow the warps that compute, take the rows in turn. Their lanes read adjacent cells.
    template <int LOADERS> DEVICE void fetch_for_all(int slot, const Tile& tile, const Field<const T>& field, Index plane) const {
        const Index i = tile.planes.wrapped(plane);
        if (!field.box.planes.has(i)) return;
#pragma unroll 4
        for (int row = threadIdx.x / LANES - WARPS; row < WARPS * R; row += LOADERS) {
#pragma unroll
            for (int part = 0; part < C; part++) {
                const int column = part * LANES + tile.lane();
                const Index j = tile.rows.wrapped(tile.rows.begin + row), k = tile.columns.wrapped(tile.columns.begin + column);
                if (field.box.rows.has(j) && field.box.columns.has(k))
                    copy(at(slot, row, column % C, column / C), field.address(i, j, k));
            }
        }
    }
    DEVICE Patch<T, R, C> take(int slot) const {
        Patch<T, R, C> patch;
        FOR_CELLS(Tile, r, c) patch(r, c) = grid::shared_element(at(slot, threadIdx.x / LANES * R + r, c, Tile::lane()));
        return patch;
    }
};

// A pass of no steps, which brings a field back from its spare memory.
template <class T> DEVICE void copy_back(T* __restrict__ result, const T* __restrict__ source, Index size) {
#pragma unroll 4
    for (Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x; at < size; at += Index(gridDim.x) * blockDim.x)
        grid::element(result + at) = grid::element(source + at);
}
}  // namespace tiles
