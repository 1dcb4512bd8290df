// Just enough of CUDA to run generated kernels on one CPU thread.
//
// Blocks run in turn. A kernel's threads run in turn too, each as far as its next barrier, on stacks of their
// own. Every element that a kernel touches is checked against the device's allocations.
#define _XOPEN_SOURCE 700
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define STENCIL_ELEMENT(pointer) emulator::checked(pointer)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace emulator {
enum Fault { NONE, BAD_ADDRESS, BAD_BARRIER };
constexpr int MOST_THREADS = 256, STACK_BYTES = 1 << 16;

static struct Bounds { const char *begin, *end; } const* allocations;
static long long allocation_count;
static Fault fault;

template <class T> static T* checked(T* pointer) {
    const char* address = (const char*)pointer;
    long long low = 0, high = allocation_count;
    while (high - low > 1) {
        const long long middle = (low + high) / 2;
        (allocations[middle].begin <= address ? low : high) = middle;
    }
    if (allocations[low].begin <= address && address + sizeof(T) <= allocations[low].end) return pointer;
    static long long elsewhere[2];
    fault = BAD_ADDRESS;
    return (T*)elsewhere;
}

static void (*kernel)(const long long*);
static const long long* arguments;
static jmp_buf scheduler, fibers[MOST_THREADS];
static bool has_fiber[MOST_THREADS], is_on_fiber, at_barrier;

static void pause() {
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

static void fiber() {
    for (;; pause()) kernel(arguments);
}

// Run the present thread to its next barrier or its end, and say whether it was a barrier.
static bool resume() {
    at_barrier = false;
    if (_setjmp(scheduler)) return at_barrier;
    if (has_fiber[threadIdx.x]) _longjmp(fibers[threadIdx.x], 1);
    static ucontext_t context;
    has_fiber[threadIdx.x] = true;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber, 0);
    return setcontext(&context);
}

static void run_block(unsigned threads, bool backwards) {
    // The first thread shows whether a barrier comes next. The others need stacks only if one ever does.
    for (bool is_waiting = true, has_waited = false; is_waiting && !fault; has_waited = true) {
        for (unsigned turn = 0; turn < threads; turn++) {
            threadIdx.x = backwards ? threads - 1 - turn : turn;
            is_on_fiber = turn == 0 || is_waiting || has_waited;
            if (!is_on_fiber) kernel(arguments);
            else if (turn == 0) is_waiting = resume();
            else if (resume() != is_waiting) fault = BAD_BARRIER;
        }
    }
}

// `numbers` holds the blocks, the threads, the order, the number of allocations, and then the arguments.
static int run(void (*entry)(const long long*), const long long* numbers, const Bounds* bounds) {
    kernel = entry, arguments = numbers + 4, fault = NONE;
    allocations = bounds, allocation_count = numbers[3], gridDim.x = numbers[0];
    for (unsigned turn = 0; turn < gridDim.x; turn++) {
        blockIdx.x = numbers[2] ? gridDim.x - 1 - turn : turn;
        run_block(numbers[1], numbers[2]);
    }
    return fault;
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
#define __emulate__(name)                                                                                \
    extern "C" int emulate_##name(const long long* numbers, const emulator::Bounds* bounds) {            \
        return emulator::run([](const long long* values) { emulator::call(name, values); }, numbers, bounds); \
    }

static void __syncthreads() {
    emulator::at_barrier = true;
    if (emulator::is_on_fiber) emulator::pause();
    else emulator::fault = emulator::BAD_BARRIER;
}

static void __threadfence() {}

static double __longlong_as_double(long long bits) { return *(double*)&bits; }

template <class T> static T __ldg(const T* pointer) { return *pointer; }

static unsigned atomicAdd(unsigned* total, unsigned amount) { return std::exchange(*total, *total + amount); }

static unsigned long long atomicMax(unsigned long long* greatest, unsigned long long offer) {
    return std::exchange(*greatest, offer > *greatest ? offer : *greatest);
}
