// Fibers: stacks of their own for the threads that wait. A tile kernel switches several times for each cell.
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#include <setjmp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace emulator {
#if defined(__x86_64__) && defined(__ELF__)
// A plain call and return, which the processor predicts. `longjmp` costs several times as much.
struct Context { void** top; };

extern "C" __attribute__((visibility("hidden"))) void switch_context(Context* from, Context* to);
asm(R"(
    .pushsection .text
switch_context:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret
    .popsection
)");

static void prepare(Context& context, char* stack, long size, void (*entry)()) {
    context.top = (void**)(stack + size) - 8;  // Six registers, the entry, and where that would return to.
    context.top[6] = (void*)entry;
}
#else
struct Context {
    jmp_buf registers;
    ucontext_t start;
    bool is_new;
};

__attribute__((noinline)) static void switch_context(Context* from, Context* to) {
    if (_setjmp(from->registers)) return;
    if (!to->is_new) _longjmp(to->registers, 1);
    to->is_new = false;
    setcontext(&to->start);
}

static void prepare(Context& context, char* stack, long size, void (*entry)()) {
    getcontext(&context.start);
    context.start.uc_stack.ss_sp = stack, context.start.uc_stack.ss_size = size, context.is_new = true;
    makecontext(&context.start, entry, 0);
}
#endif

struct Fiber {
    static constexpr long STACK_BYTES = 33 << 12;  // An odd count of pages spreads them over the TLB.
    Context context;
    char* stack;
    long size;

    // Stacks end at different places in their pages, or they would all compete for the same lines of the cache.
    explicit Fiber(long number) : size(STACK_BYTES - number * 5 % 64 * 64) {
        stack = (char*)mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
        if (stack == MAP_FAILED) abort();
#ifdef MADV_NOHUGEPAGE
        madvise(stack, STACK_BYTES, MADV_NOHUGEPAGE);
#endif
    }
};
}  // namespace emulator
