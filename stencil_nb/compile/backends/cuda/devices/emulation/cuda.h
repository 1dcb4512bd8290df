// Just enough of CUDA for a host compiler. machine.h comes before it, and a module's kernels after it.
#include <math.h>

#include <utility>

#define STENCIL_EMULATED
#define STENCIL_ELEMENT(pointer) emulator::checked(pointer)
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __shared__ static
#define threadIdx (emulator::machine->thread_index)
#define blockIdx (emulator::machine->block_index)
#define blockDim (emulator::machine->block_size)
#define gridDim (emulator::machine->grid_size)
constexpr int warpSize = emulator::WARP;

// `__shared__` variables are a module's only zeroed data, so the scheduler can give each block its own.
#ifdef __ELF__
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
#else
static char *const __bss_start = nullptr, *const _end = nullptr;
#endif

namespace emulator {
static Machine* machine = (Machine*)1;  // Not zero, which would put it among them.

#define UNCOUNTED __attribute__((no_sanitize("thread")))

UNCOUNTED __noinline__ static void check(const char* address, int size, int alignment) {
    if (!machine->recent_at(address).holds(address, size)) machine->look_up(address, size);
    if ((Word)address & (alignment - 1)) machine->fail(MISALIGNED);
}

template <class T> static T* checked(T* pointer) {
    check((const char*)pointer, sizeof(T), alignof(T));
    return pointer;
}

template <class T> static T* checked_shared(T* pointer) {
    if (!machine->dynamic_shared.holds((const char*)pointer, sizeof(T))) machine->fail(BAD_SHARED_ADDRESS);
    if ((Word)pointer % alignof(T)) machine->fail(MISALIGNED);
    return pointer;
}

static unsigned lane() { return threadIdx.x % WARP; }

template <class T> static T shuffle(unsigned mask, T value, unsigned source_lane) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8, "CUDA shuffles 32 or 64 bits");
    Word bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    bits = machine->exchange(sizeof(T) == 4 ? SHUFFLE_32 : SHUFFLE_64, mask, bits, source_lane);
    __builtin_memcpy(&value, &bits, sizeof(T));
    return value;
}

template <class T> static T replace(T* place, T value) {
    machine->has_progressed |= *place != value;
    return std::exchange(*place, value);
}

template <class... Types, size_t... places>
static void call(void (*function)(Types...), const long long* values, std::index_sequence<places...>) {
    function((Types)values[places]...);
}

template <class... Types> static void call(void (*function)(Types...), const long long* values) {
    call(function, values, std::index_sequence_for<Types...>());
}
}  // namespace emulator

// No variable's name starts with an underscore, so a module's `#undef` lines spare this.
#define __emulate__(name)                                                                              \
    extern "C" __attribute__((visibility("default"))) void emulate_##name(emulator::Machine* _machine, \
                                                                          emulator::Kernel* _kernel) { \
        emulator::machine = _machine;                                                                  \
        *_kernel = {[](const long long* _values) { emulator::call(name, _values); }, {__bss_start, _end}}; \
    }

// The counter tells one place in the source from another: all threads have to reach the same one.
#define __syncthreads() ((void)emulator::machine->barrier(__COUNTER__ + 1, false))
#define __syncthreads_or(vote) ((int)emulator::machine->barrier(__COUNTER__ + 1, vote))

static void __syncwarp(unsigned mask = ~0u) { emulator::machine->exchange(emulator::SYNC_WARP, mask, 0, 0); }

static unsigned __ballot_sync(unsigned mask, int vote) {
    return emulator::machine->exchange(emulator::BALLOT, mask, vote != 0, 0);
}
static int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
static int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// CUDA has overloads, so a narrow type is promoted: hence the `+`.
template <class T> static auto __shfl_sync(unsigned mask, T value, int lane) {
    return emulator::shuffle(mask, +value, unsigned(lane) % emulator::WARP);
}
template <class T> static auto __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    const unsigned lane = emulator::lane();
    return emulator::shuffle(mask, +value, lane >= distance ? lane - distance : lane);
}
template <class T> static auto __shfl_down_sync(unsigned mask, T value, unsigned distance) {
    const unsigned lane = emulator::lane();
    return emulator::shuffle(mask, +value, lane + distance < emulator::WARP ? lane + distance : lane);
}
template <class T> static auto __shfl_xor_sync(unsigned mask, T value, int flipped) {
    return emulator::shuffle(mask, +value, (emulator::lane() ^ flipped) % emulator::WARP);
}

static void __threadfence() { asm volatile("" ::: "memory"); }
static void __threadfence_block() { __threadfence(); }

static double __longlong_as_double(long long bits) { return *(double*)&bits; }

template <class T> static T __ldg(const T* pointer) { return *pointer; }
template <class T> static T __ldcg(const T* pointer) { return *pointer; }

template <class T> static T atomicAdd(T* total, decltype(+T()) amount) {
    return emulator::replace<T>(total, *total + amount);
}
template <class T> static T atomicMax(T* greatest, decltype(+T()) offer) {
    return emulator::replace<T>(greatest, offer > *greatest ? offer : *greatest);
}
template <class T> static T atomicOr(T* flags, decltype(+T()) more) {
    return emulator::replace<T>(flags, *flags | more);
}
template <class T> static T atomicExch(T* place, decltype(+T()) value) { return emulator::replace<T>(place, value); }

// To count traffic, a module is compiled as for the thread sanitizer, which calls these at each load and store.
#ifdef STENCIL_COUNTED
#define HOOK(name, is_write, size, ...)                                          \
    extern "C" UNCOUNTED void __tsan_##name(void* address, ##__VA_ARGS__) {      \
        if (emulator::machine != (emulator::Machine*)1)                          \
            emulator::machine->count((const char*)address, size, is_write);      \
    }
#define HOOKS(size)                                          \
    HOOK(read##size, false, size) HOOK(write##size, true, size) \
    HOOK(unaligned_read##size, false, size) HOOK(unaligned_write##size, true, size)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK(read_range, false, size, long size) HOOK(write_range, true, size, long size)
extern "C" UNCOUNTED void __tsan_init() {}
extern "C" UNCOUNTED void __tsan_func_entry(void*) {}
extern "C" UNCOUNTED void __tsan_func_exit(void*) {}
#undef HOOK
#undef HOOKS
#endif
#undef UNCOUNTED
