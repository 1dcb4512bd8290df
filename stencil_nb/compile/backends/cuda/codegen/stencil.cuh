// What generated kernels stand on: arrays, the place of a thread, and reductions. It is CUDA and HIP alike.
// `Index` is defined before it.
#ifndef STENCIL_ELEMENT
#define STENCIL_ELEMENT(pointer) (pointer)
#endif
#ifndef STENCIL_TEAMS
#define STENCIL_TEAMS 1
#endif

namespace grid {
constexpr int THREADS = 256;

// A block of a resident kernel is several teams, each of which stands for a block of THREADS.
constexpr int TEAMS = STENCIL_TEAMS;
DEVICE unsigned thread() { return TEAMS == 1 ? threadIdx.x : threadIdx.x % THREADS; }

template <class T> DEVICE T& element(T* pointer) { return *STENCIL_ELEMENT(pointer); }
// The read-only path lets the compiler move loads ahead of stores.
DEVICE float element(const float* pointer) { return __ldg(STENCIL_ELEMENT(pointer)); }
DEVICE double element(const double* pointer) { return __ldg(STENCIL_ELEMENT(pointer)); }

template <class T, int RANK> struct Array {
    T* memory;
    Index strides[RANK + (RANK == 0)];

    template <class... Indices> DEVICE decltype(auto) operator()(Indices... indices) const {
        Index offset = 0;
        int axis = 0;
        ((offset += Index(indices) * strides[axis++]), ...);
        return element(memory + offset);
    }
};

// A block is a few rows of 2^log_width neighbouring lanes, and `blocks_per_row` blocks lie side by side.
struct Tile {
    Index lane, row;

    DEVICE Tile(unsigned block, unsigned blocks_per_row, int log_width)
        : lane((Index(block % blocks_per_row) << log_width) + (thread() & ((1 << log_width) - 1))),
          row(Index(block / blocks_per_row) * (THREADS >> log_width) + (thread() >> log_width)) {}
};

// For an index that is short of two periods.
DEVICE Index wrap(Index index, Index period) { return index < period ? index : index - period; }

// An index from an array. One that is out of range fails a check, and must do no harm until then.
DEVICE Index lookup(long long index, Index length) {
    if (index < 0) index += length;
    return index >= 0 && index < length ? index : 0;
}

DEVICE void claim(long long& latest, long long turn) {
    atomicMax((unsigned long long*)&latest, (unsigned long long)turn);
}

// A running reduction. A sum of floats keeps its rounding error too (Knuth's two-sum).
template <class T> struct alignas(8) Total {
    T value, error;
};

struct Sum {
    template <class T> static DEVICE void take(Total<T>& total, T term) {
        const T sum = np::add(total.value, term);
        if constexpr (np::is_float<T>) {
            const T taken = sum - total.value;
            total.error += (total.value - (sum - taken)) + (term - taken);
        }
        total.value = sum;
    }
};

#define REDUCTION(Name, ufunc)                                                \
    struct Name {                                                             \
        template <class T> static DEVICE void take(Total<T>& total, T term) { \
            total.value = np::ufunc(total.value, term);                       \
        }                                                                     \
    };
REDUCTION(Product, multiply)
REDUCTION(Greatest, maximum)
REDUCTION(Least, minimum)
#undef REDUCTION

template <class T> DEVICE T result(Total<T> total) {
    // The error of an infinite sum is NaN, and adding a zero would lose the sign of another.
    if constexpr (np::is_float<T>) {
        if (total.error == total.error && total.error != 0) return total.value + total.error;
    }
    return total.value;
}

template <class Kind, class T> DEVICE void merge(Total<T>& total, Total<T> other) {
    Kind::take(total, other.value);
    if constexpr (np::is_float<T>) total.error += other.error;
}

// A place for each thread. All reductions of one size share them.
template <int WORDS> DEVICE void* places() {
    __shared__ long long words[TEAMS][THREADS * WORDS];
    return words[TEAMS == 1 ? 0 : threadIdx.x / THREADS];
}

// Leaves the block's total with its first thread, and says whether this is that thread.
template <class Kind, class T> DEVICE bool over_block(Total<T>& total) {
    Total<T>* const totals = (Total<T>*)places<sizeof(Total<T>) / 8>();
    __syncthreads();
    totals[thread()] = total;
    for (unsigned width = THREADS / 16; width; width /= 16) {
        __syncthreads();
        if (thread() < width) {
            // Unrolled whole, it would take more registers than the stencil beside it.
#pragma unroll 3
            for (int part = 1; part < 16; part++) merge<Kind>(total, totals[thread() + part * width]);
            totals[thread()] = total;
        }
    }
    return thread() == 0;
}

// Each block leaves its total in `memory`.
template <class Kind, class T> DEVICE void hand_in(Total<T> total, void* memory, unsigned block) {
    if (over_block<Kind>(total)) element((Total<T>*)memory + block) = total;
}

// When all have, one block combines them, always in one order. `total` starts as the neutral element.
template <class Kind, class T> DEVICE void combine(T& destination, Total<T> total, void* memory, unsigned blocks) {
#pragma unroll 1
    for (unsigned block = thread(); block < blocks; block += THREADS) {
        // Volatile, to pass this multiprocessor's cache.
        union { long long words[sizeof(Total<T>) / 8]; Total<T> total; } other;
        for (unsigned word = 0; word < sizeof(Total<T>) / 8; word++)
            other.words[word] = ((volatile long long*)((Total<T>*)memory + block))[word];
        merge<Kind>(total, other.total);
    }
    if (over_block<Kind>(total) && threadIdx.x == 0) destination = result(total);
}

// With a fence, the last block sees all that the others have stored. Without, it knows only that they have
// done with `State`. That spares each block a wait for its stores, and its multiprocessor an emptied cache.
enum Fence { NO_FENCE, FENCE };

// True in the first thread of the last block to come here. The other threads need not wait for the answer.
template <Fence fence> DEVICE bool is_last_thread(unsigned& finished) {
    __syncthreads();
    if (threadIdx.x != 0) return false;
    if (fence) __threadfence();
    if (atomicAdd(&finished, 1u) != gridDim.x - 1) return false;
    finished = 0;
    __threadfence();
    return true;
}

// True in all the threads of that block.
DEVICE bool is_last_block(unsigned& finished) { return __syncthreads_or(is_last_thread<FENCE>(finished)); }
}  // namespace grid
