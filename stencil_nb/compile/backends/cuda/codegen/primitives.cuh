// What kernels need of a card that plain CUDA has no word for. Each is written for the emulator too.
namespace grid {
#ifdef STENCIL_EMULATED
DEVICE void barrier() { emulator::machine->barrier(0, false); }
DEVICE void pause() { emulator::machine->pause(); }

DEVICE char* shared_memory() { return emulator::machine->dynamic_shared.begin; }
template <class T> DEVICE T& shared_element(T* pointer) { return *emulator::checked_shared(pointer); }

template <class T> DEVICE void copy_async(T* shared, const T* global) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8 || sizeof(T) == 16, "cp.async has no other size");
    emulator::machine->start_copy((char*)&shared_element(shared), (const char*)emulator::checked(global), sizeof(T));
}
DEVICE void commit_copies() { emulator::machine->commit_copies(); }
template <int GROUPS_LEFT> DEVICE void wait_for_copies() { emulator::machine->wait_for_copies(GROUPS_LEFT); }

#else
// For all threads of a block. Unlike `__syncthreads`, warps may reach it at different places in the code.
DEVICE void barrier() {
#if __CUDA_ARCH__ >= 700
    asm volatile("barrier.sync 0;" ::: "memory");
#else
    __syncthreads();
#endif
}

// Belongs in each turn of a loop that waits for another thread.
DEVICE void pause() { asm volatile("" ::: "memory"); }

// The block's dynamic shared memory. The emulator checks what is reached through `shared_element`.
DEVICE char* shared_memory() {
    extern __shared__ __attribute__((aligned(16))) char dynamic_shared_memory[];
    return dynamic_shared_memory;
}
template <class T> DEVICE T& shared_element(T* pointer) { return *pointer; }

// Start a copy to dynamic shared memory, between addresses that are multiples of its size. A thread gathers its
// copies into groups, and then waits for all but its newest few groups. Other threads need a barrier after that.
#if __CUDA_ARCH__ >= 800
template <class T> DEVICE void copy_async(T* shared, const T* global) {
    const unsigned to = __cvta_generic_to_shared(shared);
    const auto from = __cvta_generic_to_global(global);
    if constexpr (sizeof(T) == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(sizeof(T)) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int GROUPS_LEFT> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS_LEFT) : "memory");
}
#else
template <class T> DEVICE void copy_async(T* shared, const T* global) { *shared = *global; }
DEVICE void commit_copies() {}
template <int GROUPS_LEFT> DEVICE void wait_for_copies() {}
#endif
#endif
}  // namespace grid
