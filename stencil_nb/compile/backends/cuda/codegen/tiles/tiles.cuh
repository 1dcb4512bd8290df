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
    DEVICE Index nearest(Index index) const { return index < first ? first : index < last ? index : last - 1; }
    DEVICE Range within(Range other) const { return {np::maximum(first, other.first), np::minimum(last, other.last)}; }
    DEVICE Range with(Range other) const {
        return first < last ? Range{np::minimum(first, other.first), np::maximum(last, other.last)} : other;
    }
};

struct Box {
    Range planes, rows, columns;

    DEVICE bool has(Index i, Index j, Index k) const { return planes.has(i) && rows.has(j) && columns.has(k); }
};

// An array, indexed by the cells of the grid.
template <class T> struct Field {
    T* memory;
    Index strides[3];
    Box box;

    DEVICE T* address(Index i, Index j, Index k) const {
        return memory + ((i - box.planes.first) * strides[0] + (j - box.rows.first) * strides[1])
                      + (k - box.columns.first) * strides[2];
    }
    DEVICE T* nearest(Index i, Index j, Index k) const {
        return address(box.planes.nearest(i), box.rows.nearest(j), box.columns.nearest(k));
    }
};

// One axis of a tile: the cells that it owns, and where its window begins.
template <int BELOW, int ABOVE, bool IS_PERIODIC> struct Side {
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

// Rounded down, unlike C's.
DEVICE constexpr int quotient(int a, int b) { return (a - (a < 0 ? b - 1 : 0)) / b; }
DEVICE constexpr int modulo(int a, int b) { return a - quotient(a, b) * b; }

// Each thread has R by C cells. A warp's lanes lie side by side, and the tile's WARPS one below the other.
template <int R, int C, int WARPS, class Planes, class Rows, class Columns> struct Tile {
    static constexpr int ROWS = R, COLUMNS = C, HEIGHT = R * WARPS, WIDTH = C * LANES;
    template <class T> using Cells = Patch<T, R, C>;
    Planes planes;
    Rows rows;
    Columns columns;

    static DEVICE int lane() { return threadIdx.x % LANES; }
    static DEVICE int warp() { return WARPS > 1 ? threadIdx.x / LANES : 0; }
    DEVICE Index row(int r) const { return rows.begin + warp() * R + r; }
    DEVICE Index column(int c) const { return columns.begin + lane() * C + c; }
    DEVICE bool owns(Index i, int r, int c) const {
        return planes.owned.has(i) && rows.owned.has(row(r)) && columns.owned.has(column(c));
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

    template <bool IS_PLAIN, class T> DEVICE const T* address(const Field<const T>& field, Index i, Index j, Index k) const {
        return IS_PLAIN ? field.address(i, j, k) : field.nearest(planes.wrapped(i), rows.wrapped(j), columns.wrapped(k));
    }
    template <bool IS_PLAIN, class T> DEVICE Cells<T> load(const Field<const T>& field, Index i) const {
        Cells<T> patch;
        FOR_CELLS(Tile, r, c) patch(r, c) = grid::element(address<IS_PLAIN>(field, i, row(r), column(c)));
        return patch;
    }
    template <bool IS_PLAIN, class T> DEVICE void store(const Field<T>& field, Index i, const Cells<T>& patch) const {
        FOR_CELLS(Tile, r, c) {
            if (owns(i, r, c) && (IS_PLAIN || field.box.has(i, row(r), column(c))))
                grid::element(field.address(i, row(r), column(c))) = patch(r, c);
        }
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
    template <bool IS_PLAIN> DEVICE void fetch(int slot, const Tile& tile, const Field<const T>& field, Index i) const {
        FOR_CELLS(Tile, r, c) {
            copy(at(slot, threadIdx.x / LANES * R + r, c, tile.lane()),
                 tile.template address<IS_PLAIN>(field, i, tile.row(r), tile.column(c)));
        }
    }
    // The LOADERS, which follow the warps that compute, take the rows in turn. Their lanes read adjacent cells.
    template <int LOADERS> DEVICE void fetch_for_all(int slot, const Tile& tile, const Field<const T>& field, Index i) const {
#pragma unroll 4
        for (int row = threadIdx.x / LANES - WARPS; row < WARPS * R; row += LOADERS) {
#pragma unroll
            for (int part = 0; part < C; part++) {
                const int column = part * LANES + tile.lane();
                copy(at(slot, row, column % C, column / C),
                     tile.template address<false>(field, i, tile.rows.begin + row, tile.columns.begin + column));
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
