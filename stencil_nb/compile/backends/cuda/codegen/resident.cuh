// What a resident kernel stands on. Each block has its own copy of `State`, in shared memory.
namespace grid {
// The teams of all blocks share out the blocks that an ordinary launch would have.
DEVICE unsigned team() { return blockIdx.x * TEAMS + threadIdx.x / THREADS; }
DEVICE unsigned teams() { return gridDim.x * TEAMS; }

// By all the threads of a block, which then wait for each other.
template <class T> DEVICE void copy(T* to, const void* from) {
    for (unsigned word = threadIdx.x; word < sizeof(T) / 4; word += TEAMS * THREADS)
        ((unsigned*)to)[word] = ((const volatile unsigned*)from)[word];
    __syncthreads();
}

// A barrier for the whole grid. Afterwards, plain loads see what any thread stored before. `__ldg` might not.
DEVICE void meet(unsigned* arrivals) {
    __syncthreads();
    if (gridDim.x == 1) return;
    if (threadIdx.x == 0) {
        // The blocks together add 2^31, so the last of them flips the top bit, and no one has to reset it.
        __threadfence();
        const unsigned before = atomicAdd(arrivals, blockIdx.x ? 1u : 0x80000000u - (gridDim.x - 1));
        while ((before ^ *(volatile unsigned*)arrivals) >> 31 == 0) pause();
        __threadfence();
    }
    __syncthreads();
}

// Every block combines the totals for itself. A quick one may meanwhile hand in the next, so two memories take turns.
template <class Kind, class T>
DEVICE void combine(T& destination, Total<T> neutral, void*& memory, void*& other, unsigned blocks) {
    combine<Kind>(destination, neutral, memory, blocks);
    if (threadIdx.x == 0) {
        void* const used = memory;
        memory = other, other = used;
    }
    __syncthreads();
}

template <class State> DEVICE void put_back(const State* own, State* stored) {
    if (blockIdx.x == 0) copy(stored, own);
}

// Give every block the first block's state.
template <class State> DEVICE void broadcast(State* own, State* stored, unsigned* arrivals) {
    __syncthreads();
    if (gridDim.x == 1) return;
    put_back(own, stored);
    meet(arrivals);
    copy(own, stored);
}
}  // namespace grid
