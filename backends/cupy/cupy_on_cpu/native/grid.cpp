// Runs a grid, one block at a time. In a kernel with barriers or shuffles each thread is a fibre,
// which runs until it has to wait for others. In any other kernel threads are plain calls.
#include "grid.h"

#include <setjmp.h>
#include <signal.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

using emu::WARP;

dim3 threadIdx, blockIdx, blockDim, gridDim;
int emu_lane;
alignas(128) char emu_dynamic_shared[48 * 1024];

// Save the callee-saved registers and the stack pointer, and resume the stack `to`.
extern "C" void emu_switch_stack(void** from, void* to);
asm(R"(
    .text
emu_switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace {

// These three are mirrored in kernels.py.
enum Schedule { FORWARD, REVERSE, SHUFFLED };
enum Fault { NONE, BAD_ADDRESS, BAD_INDEX, MISALIGNED, DEADLOCK, ARITHMETIC };
struct Launch {
    const emu::Entry* entry;
    void** arguments;
    dim3 grid, block;
    unsigned dynamic_shared;
    int schedule, has_barriers, flushes, catches;
};

constexpr int MOST_THREADS = 1024;
constexpr int STACK = 64 * 1024 + 320;  // the odd part spreads the stacks over the cache's sets
constexpr int POISON = 0xff;
constexpr unsigned FLUSH_SUBNORMALS = 0x8040;

// Sets of lanes are bit masks.
struct Warp {
    unsigned alive, ready, waiting;  // a live lane that is neither of the others waits for the block
    uint64_t meeting[WARP];          // the kind and mask of what each lane waits for
    uint64_t given[WARP], shuffled[WARP];
    unsigned ayes, votes, met[WARP];
};

Launch launch;
sigjmp_buf escape;
std::minstd_rand shuffler;
dim3 indices[MOST_THREADS];
alignas(64) char stacks[MOST_THREADS][STACK];
void *fibres[MOST_THREADS], *scheduler;
Warp warps[MOST_THREADS / WARP], *warp;
int thread, turns[WARP], turn, last_turn;
int block_ayes, block_votes;

[[noreturn]] void fail(Fault fault) { siglongjmp(escape, fault); }

template <class T> void arrange(T* first, T* last) {
    if (launch.schedule == REVERSE) std::reverse(first, last);
    if (launch.schedule == SHUFFLED) std::shuffle(first, last, shuffler);
}

template <class Visit> void in_order(size_t count, Visit visit) {
    static std::vector<size_t> order;  // for each caller; `fail` would skip a local's destructor
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    arrange(order.data(), order.data() + count);
    for (size_t i : order) visit(i);
}

dim3 unravel(size_t i, dim3 size) {
    return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

void become(int next) {
    thread = next;
    threadIdx = indices[next];
    emu_lane = unsigned(next) % WARP;
}

// Switch to the lane whose turn is next, or to the scheduler after the last.
inline void pass_on(void** from) {
    if (turn == last_turn) return emu_switch_stack(from, scheduler);
    become(turns[turn++]);
    emu_switch_stack(from, fibres[thread]);
}

void run_fibre() {
    launch.entry->call(launch.arguments);
    warp->alive &= ~(1u << emu_lane);
    pass_on(&fibres[thread]);
}

inline void meet(emu::Meeting kind, unsigned mask) {
    warp->meeting[emu_lane] = uint64_t(kind) << 32 | mask | 1u << emu_lane;
    warp->waiting |= 1u << emu_lane;
    pass_on(&fibres[thread]);
}

// Wake each group of lanes whose live members have all arrived.
void release_lanes() {
    for (unsigned left = warp->waiting; left;) {
        const uint64_t meeting = warp->meeting[__builtin_ctz(left)];
        unsigned arrived = 0;
        for (int lane = 0; lane < WARP; lane++) arrived |= (warp->meeting[lane] == meeting) << lane;
        arrived &= warp->waiting;
        left &= ~arrived;
        if (arrived != (unsigned(meeting) & warp->alive)) continue;
        for (int lane = 0; lane < WARP; lane++)
            if (arrived >> lane & 1) warp->met[lane] = arrived;
        warp->waiting &= ~arrived;
        warp->ready |= arrived;
    }
    std::memcpy(warp->shuffled, warp->given, sizeof warp->given);
    warp->votes = warp->ayes;
}

// Run a warp until all its lanes have finished or wait for the block.
void run_warp(int index) {
    warp = &warps[index];
    warp->ready = warp->alive;
    while (warp->ready) {
        for (turn = last_turn = 0; warp->ready; warp->ready &= warp->ready - 1)
            turns[last_turn++] = index * WARP + __builtin_ctz(warp->ready);
        arrange(turns, turns + last_turn);
        pass_on(&scheduler);
        if (warp->waiting) release_lanes();
    }
    if (warp->waiting) fail(DEADLOCK);
}

void run_fibres(int threads) {
    const int count = (threads + WARP - 1) / WARP;
    for (int i = 0; i < count; i++) warps[i].alive = warps[i].waiting = 0;
    for (int i = 0; i < threads; i++) {
        void** frame = (void**)(stacks[i] + STACK) - 8;  // six registers, then where to return
        frame[6] = (void*)run_fibre;
        fibres[i] = frame;
        warps[i / WARP].alive |= 1u << i % WARP;
    }
    while (std::any_of(warps, warps + count, [](const Warp& one) { return one.alive; })) {
        block_votes = block_ayes;
        block_ayes = 0;
        in_order(count, [](int index) { run_warp(index); });
    }
}

void run_grid() {
    const emu::Entry& entry = *launch.entry;
    gridDim = launch.grid;
    blockDim = launch.block;
    const int threads = blockDim.x * blockDim.y * blockDim.z;
    for (int i = 0; i < threads; i++) indices[i] = unravel(i, blockDim);
    shuffler.seed();
    in_order(size_t(gridDim.x) * gridDim.y * gridDim.z, [&](size_t block) {
        blockIdx = unravel(block, gridDim);
        std::memset(entry.shared_begin, POISON, entry.shared_end - entry.shared_begin);
        std::memset(emu_dynamic_shared, POISON, launch.dynamic_shared);
        if (launch.has_barriers) return run_fibres(threads);
        in_order(threads, [&](int i) {
            become(i);
            entry.call(launch.arguments);
        });
    });
}

void on_signal(int number, siginfo_t* info, void*) {
    fail(number == SIGFPE ? ARITHMETIC : info->si_code == SI_KERNEL ? MISALIGNED : BAD_ADDRESS);
}

}  // namespace

extern "C" {

int emu_sync_block(bool predicate) {
    block_ayes += predicate;
    pass_on(&fibres[thread]);
    return block_votes;
}

void emu_sync_warp(unsigned mask) { meet(emu::BARRIER, mask); }

unsigned long long emu_sync_shuffle(unsigned mask, unsigned long long value, int lane) {
    warp->given[emu_lane] = value;
    meet(emu::SHUFFLE, mask);
    return warp->met[emu_lane] >> lane & 1 ? warp->shuffled[lane] : ~0ull;
}

unsigned emu_sync_vote(unsigned mask, bool predicate) {
    warp->ayes = (warp->ayes & ~(1u << emu_lane)) | unsigned(predicate) << emu_lane;
    meet(emu::VOTE, mask);
    return warp->votes & warp->met[emu_lane];
}

// What g++ calls under -fsanitize=bounds,alignment.
void __ubsan_handle_out_of_bounds_abort() { fail(BAD_INDEX); }
void __ubsan_handle_type_mismatch_v1_abort() { fail(MISALIGNED); }

int emu_run(const Launch* given) {
    launch = *given;
    struct sigaction ours = {}, segv, fpe;
    ours.sa_sigaction = on_signal;
    ours.sa_flags = SA_SIGINFO | SA_NODEFER;
    if (launch.catches) sigaction(SIGSEGV, &ours, &segv), sigaction(SIGFPE, &ours, &fpe);
    const unsigned modes = _mm_getcsr();
    if (launch.flushes) _mm_setcsr(modes | FLUSH_SUBNORMALS);
    const int fault = sigsetjmp(escape, 0);
    if (!fault) run_grid();
    _mm_setcsr(modes);
    if (launch.catches) sigaction(SIGSEGV, &segv, nullptr), sigaction(SIGFPE, &fpe, nullptr);
    return fault;
}
}
