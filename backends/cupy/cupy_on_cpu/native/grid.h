// What a compiled kernel and the scheduler in grid.cpp know of each other.
#pragma once

struct dim3 { unsigned x, y, z; };

namespace emu {

constexpr int WARP = 32;

// The lanes in a mask meet only if all of them wait in the same kind of call.
enum Meeting { BARRIER, SHUFFLE, VOTE };

struct Entry {
    const int* sizes;  // the number of arguments, then the size of each
    void (*call)(void** arguments);
    char *shared_begin, *shared_end;
};

}  // namespace emu

#pragma GCC visibility push(default)
extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern int emu_lane;
alignas(128) extern char emu_dynamic_shared[48 * 1024];

// Wait for the block. Returns how many threads gave a true `predicate`.
int emu_sync_block(bool predicate);
// Wait for the lanes in `mask`. Returns the value that `lane` gave, or poison if it gave none.
unsigned long long emu_sync_shuffle(unsigned mask, unsigned long long value, int lane);
// Wait for the lanes in `mask`. Returns those that gave a true `predicate`.
unsigned emu_sync_vote(unsigned mask, bool predicate);
void emu_sync_warp(unsigned mask);
}
#pragma GCC visibility pop
