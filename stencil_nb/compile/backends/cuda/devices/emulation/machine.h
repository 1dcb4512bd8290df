// What a module of kernels (cuda.h) and the scheduler (scheduler.cpp) share. They are compiled apart.
namespace emulator {
// `_FAULTS` in emulator.py words them, in this order.
enum Fault { NONE, BAD_ADDRESS, MISALIGNED, BAD_SHARED_ADDRESS, BAD_BARRIER, BAD_SHUFFLE, ENDLESS_SPIN };
enum Exchange { SHUFFLE_32, SHUFFLE_64, BALLOT, SYNC_WARP };
constexpr int WARP = 32, RECENT = 1024, LOG_ALIGNMENT = 8;
typedef unsigned long long Word;

struct Bounds {
    char *begin, *end;

    bool holds(const char* address, int size) const { return begin <= address && address + size <= end; }
};

struct Machine {
    struct { unsigned x; } thread_index, block_index, block_size, grid_size;
    Bounds dynamic_shared;
    Bounds recent[RECENT];  // Allocations that were touched lately, by a hash of the address.
    bool has_progressed;    // An atomic operation has changed something, which may end a spin.

    void (*fail)(Fault);
    void (*look_up)(const char* address, int size);
    bool (*barrier)(int place, bool vote);
    Word (*exchange)(Exchange, unsigned mask, Word value, unsigned source_lane);
    void (*pause)();
    void (*start_copy)(char* shared, const char* global, int size);
    void (*commit_copies)();
    void (*wait_for_copies)(int groups_left);
    void (*count)(const char* address, long size, bool is_write);

    Bounds& recent_at(const char* address) { return recent[((Word)address >> LOG_ALIGNMENT) % RECENT]; }
};

struct Kernel {
    void (*run_thread)(const long long* arguments);
    Bounds static_shared;
};
}  // namespace emulator
