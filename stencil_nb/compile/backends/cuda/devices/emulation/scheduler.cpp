// Runs a kernel's threads on one CPU thread. fibers.h and machine.h come before it.
//
// The order is as unkind as CUDA allows, so that a race gives a wrong value. Blocks run in a shuffled order. Between
// two barriers a block's warps do too, each as far as it can go, and within a warp the next lane is drawn at random.
// The blocks of a cooperative launch take turns, each until all that it has left to do is to spin.
//
// There is no scheduling thread: a thread that has to wait picks the next, and switches straight to it. A thread that
// ends hands its fiber on, so a kernel that never waits needs only one.
#include <string.h>

#include <unordered_set>
#include <utility>
#include <vector>

namespace emulator {
constexpr int POISON = 0xFF;  // NaN, which shows up a read of what was never written.
constexpr int SHARED_MARGIN = 1 << 14, SECTOR = 32, IDLE_ROUNDS = 256;

// `_Launch` in emulator.py is the same.
struct Launch {
    void (*describe)(Machine*, Kernel*);
    const long long* arguments;
    const Bounds* allocations;
    long long allocation_count, blocks, threads, shared_bytes, is_cooperative, is_counted, seed;
    long long read, written, read_by_blocks, written_by_blocks;
};

struct Copy {
    char* shared;
    const char* global;
    int size, group;
};

struct Copies {
    std::vector<Copy> pending;
    int committed_groups;
};

// Each set of lanes is a mask.
struct Warp {
    unsigned present, ready, exchanging, spinning, at_barrier;
    Fiber* fibers[WARP];
    struct { Exchange kind; unsigned mask, source; Word value; } offers[WARP];
    Word results[WARP];
};

struct Sectors {
    std::unordered_set<Word> touched[2];  // Read, and written.
};

struct Block {
    unsigned index, threads_left, waiting;
    int barrier_place;
    bool votes, outcome;
    std::vector<Warp> warps;
    std::vector<unsigned> turns;  // The warps that have yet to run before the barrier. The last is next.
    std::vector<Copies> copies;
    std::vector<char> dynamic_shared, static_shared;
    Sectors sectors;
};

static Machine machine;
static Launch* launch;
static Kernel kernel;
static Fault fault;
static Word random_state, last_checksum;
static int idle_rounds;
static Sectors sectors;
static std::vector<Block> blocks;            // One, or all of a cooperative launch.
static std::vector<unsigned> unstarted;      // The indices of blocks.
static std::vector<Block*> round, next_round;  // The blocks that wait for a turn.
static Block* block;
static Warp* warp;
static unsigned lane;
static Context host;
static std::vector<Fiber*> all_fibers, idle_fibers;
static Fiber* fiber;

static unsigned random_below(unsigned limit) {
    random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (random_state >> 32) * limit >> 32;
}

template <class T> static void shuffle(std::vector<T>& items) {
    for (unsigned left = items.size(); left > 1; left--) std::swap(items[left - 1], items[random_below(left)]);
}

static void fail(Fault found) {
    fault = found;
    switch_context(&fiber->context, &host);
}

// Memory

static const Bounds* allocation_of(const char* address, long size) {
    long long low = 0, high = launch->allocation_count;
    while (high - low > 1) {
        const long long middle = (low + high) / 2;
        (launch->allocations[middle].begin <= address ? low : high) = middle;
    }
    return high && launch->allocations[low].holds(address, size) ? launch->allocations + low : nullptr;
}

static void look_up(const char* address, int size) {
    if (const Bounds* found = allocation_of(address, size)) machine.recent_at(address) = *found;
    else fail(BAD_ADDRESS);
}

static void count(const char* address, long size, bool is_write) {
    if (!block || !allocation_of(address, size)) return;
    for (Word sector = (Word)address / SECTOR; sector <= ((Word)address + size - 1) / SECTOR; sector++) {
        if (!block->sectors.touched[is_write].insert(sector).second) continue;
        (is_write ? launch->written_by_blocks : launch->read_by_blocks) += SECTOR;
        if (sectors.touched[is_write].insert(sector).second) (is_write ? launch->written : launch->read) += SECTOR;
    }
}

static Word checksum_of_memory() {
    Word sum = 0;
    for (const Bounds* each = launch->allocations; each < launch->allocations + launch->allocation_count; each++)
        for (const char* byte = each->begin; byte < each->end; byte++) sum = sum * 31 + *byte;
    return sum;
}

static Copies& own_copies() {
    block->copies.resize(launch->threads);
    return block->copies[machine.thread_index.x];
}

static void start_copy(char* shared, const char* global, int size) {
    if (((Word)shared | (Word)global) % size) fail(MISALIGNED);
    if (launch->is_counted) count(global, size, false);
    memset(shared, POISON, size);
    Copies& copies = own_copies();
    copies.pending.push_back({shared, global, size, copies.committed_groups});
}

static void commit_copies() { own_copies().committed_groups++; }

static void wait_for_copies(int groups_left) {
    Copies& copies = own_copies();
    auto copy = copies.pending.begin();
    for (; copy != copies.pending.end() && copy->group < copies.committed_groups - groups_left; ++copy)
        memcpy(copy->shared, copy->global, copy->size);
    copies.pending.erase(copies.pending.begin(), copy);
}

// Blocks

static void deal_turns() {
    for (unsigned number = 0; number < block->warps.size(); number++)
        if (block->warps[number].ready) block->turns.push_back(number);
    shuffle(block->turns);
}

static void enter(Block* next) {
    block = next, machine.block_index.x = next->index;
    char* shared = (char*)((Word)next->dynamic_shared.data() + SHARED_MARGIN & ~Word(15));
    machine.dynamic_shared = {shared, shared + launch->shared_bytes};
}

static void start_block(Block* next) {
    next->index = unstarted.back(), unstarted.pop_back();
    next->threads_left = launch->threads, next->waiting = 0, next->votes = false;
    next->warps.resize((launch->threads + WARP - 1) / WARP);
    for (unsigned number = 0; number < next->warps.size(); number++) {
        Warp& each = next->warps[number];
        const long long lanes = launch->threads - number * WARP;
        each.present = each.ready = lanes < WARP ? (1u << lanes) - 1 : ~0u;
        each.exchanging = each.spinning = each.at_barrier = 0;
        memset(each.fibers, 0, sizeof each.fibers);
    }
    next->turns.clear(), next->copies.clear(), next->sectors = {};
    next->dynamic_shared.resize(launch->shared_bytes + 2 * SHARED_MARGIN);
    if (launch->shared_bytes) memset(next->dynamic_shared.data(), POISON, next->dynamic_shared.size());
    memset(kernel.static_shared.begin, POISON, kernel.static_shared.end - kernel.static_shared.begin);
    enter(next);
    deal_turns();
}

static bool is_poisoned(const char* begin, const char* end) {
    return *begin == char(POISON) && !memcmp(begin, begin + 1, end - begin - 1);
}

static void finish_block() {
    const char *begin = block->dynamic_shared.data(), *end = begin + block->dynamic_shared.size();
    const auto [used_begin, used_end] = machine.dynamic_shared;
    if (launch->shared_bytes && !(is_poisoned(begin, used_begin) && is_poisoned(used_end, end)))
        fail(BAD_SHARED_ADDRESS);
    machine.has_progressed = true;
}

static void suspend_block() {
    block->static_shared.assign(kernel.static_shared.begin, kernel.static_shared.end);
    next_round.push_back(block);
}

// A spin cannot end once round after round has left the memory as it was.
static void start_round() {
    std::swap(round, next_round);
    shuffle(round);
    if (std::exchange(machine.has_progressed, false)) idle_rounds = 0;
    if (++idle_rounds % IDLE_ROUNDS) return;
    const Word checksum = checksum_of_memory();
    if (std::exchange(last_checksum, checksum) == checksum && idle_rounds > IDLE_ROUNDS) fail(ENDLESS_SPIN);
}

static void resume_block() {
    if (round.empty()) start_round();
    enter(round.back()), round.pop_back();
    memcpy(kernel.static_shared.begin, block->static_shared.data(), block->static_shared.size());
    for (Warp& each : block->warps) each.ready = std::exchange(each.spinning, 0);
    deal_turns();
}

// No thread of the block can go on. Find some that can, or return false at the end of the launch.
static bool unblock() {
    if (block->waiting == launch->threads) {
        block->waiting = 0, block->outcome = std::exchange(block->votes, false);
        for (Warp& each : block->warps) each.ready = std::exchange(each.at_barrier, 0);
        return deal_turns(), true;
    }
    unsigned spinning = 0, exchanging = 0;
    for (const Warp& each : block->warps) spinning |= each.spinning, exchanging |= each.exchanging;
    if (spinning) suspend_block();
    else if (block->threads_left) fail(exchanging ? BAD_SHUFFLE : BAD_BARRIER);
    else finish_block();
    if (!unstarted.empty() && (launch->is_cooperative || !spinning)) start_block(block + launch->is_cooperative);
    else if (round.empty() && next_round.empty()) return false;
    else resume_block();
    return true;
}

// Threads

__attribute__((noinline)) static bool pick_warp() {
    if (block->turns.empty() && !unblock()) return false;
    warp = &block->warps[block->turns.back()];
    machine.thread_index.x = block->turns.back() * WARP;
    block->turns.pop_back();
    return true;
}

static inline bool pick_thread() {
    if (!warp->ready && !pick_warp()) return false;
    const unsigned first = random_below(WARP), ready = warp->ready;
    lane = (first + __builtin_ctz(ready >> first | ready << (-first % WARP))) % WARP;
    warp->ready &= ~(1u << lane);
    machine.thread_index.x = machine.thread_index.x / WARP * WARP + lane;
    return true;
}

static void run_threads();

__attribute__((noinline)) static Fiber* idle_fiber() {
    if (idle_fibers.empty()) {
        Fiber* made = all_fibers.emplace_back(new Fiber(all_fibers.size()));
        prepare(made->context, made->stack, made->size, run_threads);
        return made;
    }
    Fiber* found = idle_fibers.back();
    idle_fibers.pop_back();
    return found;
}

// Let other threads run, until this one is picked again.
static inline void wait() {
    Fiber* const own = warp->fibers[lane] = fiber;
    pick_thread();
    fiber = warp->fibers[lane] ? warp->fibers[lane] : idle_fiber();
    if (fiber != own) switch_context(&own->context, &fiber->context);
}

static void run_threads() {
    for (;;) {
        kernel.run_thread(launch->arguments);
        block->threads_left--;
        const bool is_over = !pick_thread();
        if (!is_over && !warp->fibers[lane]) continue;
        Fiber* const own = idle_fibers.emplace_back(fiber);
        fiber = warp->fibers[lane];
        switch_context(&own->context, is_over ? &host : &fiber->context);
    }
}

static bool barrier(int place, bool vote) {
    if (block->waiting++ && block->barrier_place != place) fail(BAD_BARRIER);
    block->barrier_place = place, block->votes |= vote, warp->at_barrier |= 1u << lane;
    wait();
    return block->outcome;
}

__attribute__((noinline)) static void complete_exchange(Exchange kind, unsigned mask) {
    unsigned votes = 0;
    for (unsigned left = mask; left; left &= left - 1) {
        const unsigned each = __builtin_ctz(left);
        const auto& offer = warp->offers[each];
        if (offer.mask != mask) return;  // That lane has another exchange to finish first.
        if (offer.kind != kind) fail(BAD_SHUFFLE);
        votes |= unsigned(offer.value & 1) << each;
    }
    for (unsigned left = mask; left; left &= left - 1) {
        const unsigned each = __builtin_ctz(left), source = warp->offers[each].source;
        warp->results[each] = kind == BALLOT ? votes : mask >> source & 1 ? warp->offers[source].value : ~Word(0);
    }
    warp->exchanging &= ~mask, warp->ready |= mask;
}

static Word exchange(Exchange kind, unsigned mask, Word value, unsigned source) {
    mask &= warp->present;
    if (!(mask >> lane & 1)) fail(BAD_SHUFFLE);
    warp->offers[lane] = {kind, mask, source, value};
    warp->exchanging |= 1u << lane;
    if ((warp->exchanging & mask) == mask) complete_exchange(kind, mask);
    wait();
    return warp->results[lane];
}

static void pause() {
    warp->spinning |= 1u << lane;
    wait();
}

extern "C" __attribute__((visibility("default"))) int run(Launch* given) {
    launch = given, block = nullptr, fault = NONE, idle_rounds = 0, sectors = {};
    random_state = (launch->seed + 1) * 0x9E3779B97F4A7C15ULL;
    const unsigned threads = launch->threads, block_count = launch->blocks;
    machine = {{}, {}, {threads}, {block_count}, {}, {}, false, fail, look_up, barrier, exchange, pause,
               start_copy, commit_copies, wait_for_copies, count};
    launch->describe(&machine, &kernel);
    unstarted.resize(block_count), round.clear(), next_round.clear();
    for (unsigned index = 0; index < block_count; index++) unstarted[index] = index;
    shuffle(unstarted);
    blocks.resize(launch->is_cooperative ? block_count : 1);
    start_block(blocks.data());
    pick_warp(), pick_thread();
    fiber = idle_fiber();
    switch_context(&host, &fiber->context);
    if (fault) {  // Threads were left where they stood.
        for (Fiber* each : all_fibers) prepare(each->context, each->stack, each->size, run_threads);
        idle_fibers = all_fibers;
    }
    return fault;
}
}  // namespace emulator
