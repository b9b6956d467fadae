// Shared by every file of kernels. The type `real` and the constant WIDTH are defined above this.

typedef long long Index;
constexpr unsigned WARP = 0xffffffffu;

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")  // for long loop bodies, which take seconds to compile unrolled
#define DEVICE __device__ __forceinline__

// The sum over each group of LANES neighbouring threads. Each of them gets the same bits.
template <int LANES>
DEVICE real lane_sum(real value) {
    UNROLLED for (int step = LANES / 2; step; step /= 2)
        value += __shfl_xor_sync(WARP, value, step, LANES);
    return value;
}

// A block fills `tile[c][i]` with `entry(i, c)`, for the first `rows` and `columns`, and with zeros
// beyond them. Neighbouring threads take neighbouring columns, as rows lie in memory. The four
// spare entries of each line spread the lines over the banks of shared memory.
template <int DEPTH, int LINE, class Entry>
DEVICE void load_transposed(real (&tile)[DEPTH][LINE], Index rows, Index columns, Entry entry) {
    for (int at = threadIdx.x; at < (LINE - 4) * DEPTH; at += blockDim.x) {
        const int i = at / DEPTH, c = at % DEPTH;
        tile[c][i] = i < rows && c < columns ? entry(i, c) : 0;
    }
}
