// Shared by the kernels in which a team of WIDTH threads serves one small matrix. Lane j holds
// column j in registers, and gets what it needs of the others through shared memory.

constexpr int THREADS = 64, TEAMS = THREADS / WIDTH;
constexpr real EPS = sizeof(real) == 4 ? 0x1p-23 : 0x1p-52;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

// Shared memory is read 16 bytes at a time. A line has one spare pack, so that the lines of a
// warp's teams lie in different banks.
constexpr int PACK = 16 / sizeof(real), LINE = WIDTH + PACK;
struct alignas(16) Pack { real at[PACK]; };

// One matrix in global memory. Along an axis of length 1 the step is 0, so that it broadcasts.
template <class Entry>
struct MatrixOf {
    const Entry* data;  // null for an array that is left out
    Index row_step, column_step;

    DEVICE Entry operator()(Index i, Index j) const { return data[i * row_step + j * column_step]; }
    DEVICE Entry at_or(Index i, Index j, Entry otherwise) const { return data ? (*this)(i, j) : otherwise; }
};

// Matrices with any strides along two batch axes, as `stack` in teams.py passes them.
template <class Entry>
struct StackOf {
    const Entry* data;
    Index inner, outer_step, inner_step, row_step, column_step;

    DEVICE MatrixOf<Entry> operator[](Index at) const {
        const Index outer = inner == 1 ? at : at / inner;
        return {data + outer * outer_step + (at - outer * inner) * inner_step, row_step, column_step};
    }
};

typedef MatrixOf<real> Matrix;
typedef StackOf<real> Stack;

// The teams of a warp share their barriers. So the spare teams of the last block repeat the last
// task, and store nothing.
struct Team {
    Index task;
    int place, j;  // of the team in its block, and of this lane in the team
    bool wanted;

    DEVICE explicit Team(Index tasks) : place(threadIdx.x / WIDTH), j(threadIdx.x % WIDTH) {
        task = (Index)blockIdx.x * TEAMS + place;
        wanted = task < tasks;
        if (!wanted) task = tasks - 1;
    }

    // This lane's column in its task's `size` entries of a result, or null if it is to store none.
    DEVICE real* own(real* result, Index size, int columns) const {
        return result && wanted && j < columns ? result + task * size + j : nullptr;
    }
};

DEVICE void team_sync() {
    if constexpr (WIDTH > 32) __syncthreads();
    else __syncwarp();
}

// Whether the flag is set in any thread that shares this one's barriers.
DEVICE bool any_beside(bool flag) {
    if constexpr (WIDTH > 32) return __syncthreads_or(flag);
    else return __any_sync(WARP, flag);
}

// Combine one value from each lane of the team. All of them get the same bits.
template <class Combine>
DEVICE real team_reduce(real value, Combine combine) {
    UNROLLED for (int step = (WIDTH > 32 ? 32 : WIDTH) / 2; step; step /= 2)
        value = combine(value, __shfl_xor_sync(WARP, value, step));
    if constexpr (WIDTH > 32) {
        __shared__ real halves[2];
        __syncthreads();
        if (threadIdx.x % 32 == 0) halves[threadIdx.x / 32] = value;
        __syncthreads();
        value = combine(halves[0], halves[1]);
    }
    return value;
}

DEVICE real team_sum(real value) { return team_reduce(value, [](real a, real b) { return a + b; }); }
DEVICE real team_max(real value) { return team_reduce(value, [](real a, real b) { return max(a, b); }); }

// The `count` entries that lie `step` apart from `at` on, and then zeros.
template <int COUNT, int SIZE>
DEVICE void load_run(real (&x)[SIZE], const real* at, Index step, int count) {
    UNROLLED for (int i = 0; i < COUNT; i++, at += step) x[i] = i < count ? *at : 0;
}

// Column j of a matrix of p x k, with zeros beyond it.
DEVICE void load_column(real (&column)[WIDTH], Matrix matrix, int p, int k, int j) {
    load_run<WIDTH>(column, matrix.data + j * matrix.column_step, matrix.row_step, j < k ? p : 0);
}

// Call `use(i, line[i])` for i up to `length`, rounded up to whole packs.
template <int SIZE, class Use>
DEVICE void each_of(const real* line, int length, Use use) {
    UNROLLED for (int i = 0; i < SIZE; i += PACK) {
        if (i >= length) break;
        const Pack pack = *(const Pack*)(line + i);
        UNROLLED for (int c = 0; c < PACK; c++) use(i + c, pack.at[c]);
    }
}

// Subtract `ratio * line` from a column, and drop its first entry. Registers cannot be indexed by
// a variable, so each step of an elimination moves the next pivot to the front. The loop over the
// steps then needs no unrolling.
DEVICE void subtract_and_shift(real (&column)[WIDTH], real ratio, const real* line, int length) {
    each_of<WIDTH>(line, length, [&](int i, real entry) {
        if (i) column[i - 1] = column[i] - ratio * entry;
    });
}
