// The twin of summed_differences in _core/distances.py, compiled for one `real`.

constexpr int WARPS = 8, ROWS = 8, COLUMNS = 4;  // each thread holds ROWS x COLUMNS sums
constexpr int HEIGHT = WARPS * ROWS, WIDTH = 32 * COLUMNS, DEPTH = 16;

__device__ real finished(real total, real slack, int root) {
    if (total < slack) total = 0;
    return root ? sqrt(total) : total;
}

// Small data sets: a thread for each entry.
extern "C" __global__ void entries(const real* a, const real* b, const real* slack_a,
                                   const real* slack_b, long long sets, long long n, long long m,
                                   int k, int root, real* out) {
    const long long entry = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (entry >= sets * n * m) return;
    const long long i = entry / m, j = i / n * m + entry % m;
    real total = 0;
    for (int c = 0; c < k; c++) {
        const real gap = a[i * k + c] - b[j * k + c];
        total += gap * gap;
    }
    out[entry] = finished(total, slack_a[i] + slack_b[j], root);
}

// Copy DEPTH columns of SIZE rows, transposed, with zeros past either end.
template <int SIZE>
__device__ void load(real (&tile)[DEPTH][SIZE + 4], const real* rows, long long count, int k,
                     int first) {
    for (int at = threadIdx.x; at < SIZE * DEPTH; at += 32 * WARPS) {
        const int i = at / DEPTH, c = at % DEPTH;
        tile[c][i] = i < count && first + c < k ? rows[(long long)i * k + first + c] : 0;
    }
}

// Large ones: a block for each HEIGHT x WIDTH tile.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
tiles(const real* a, const real* b, const real* slack_a, const real* slack_b, long long sets,
      long long n, long long m, int k, int root, real* out) {
    __shared__ alignas(16) real left[DEPTH][HEIGHT + 4], right[DEPTH][WIDTH + 4];
    const unsigned across = (m + WIDTH - 1) / WIDTH, down = (n + HEIGHT - 1) / HEIGHT;
    const long long set = blockIdx.x / across / down;
    const long long top = blockIdx.x / across % down * HEIGHT, side = blockIdx.x % across * WIDTH;
    const int lane = threadIdx.x % 32, band = threadIdx.x / 32 * ROWS;

    real total[ROWS][COLUMNS] = {};
    for (int first = 0; first < k; first += DEPTH) {
        __syncthreads();
        load<HEIGHT>(left, a + (set * n + top) * k, n - top, k, first);
        load<WIDTH>(right, b + (set * m + side) * k, m - side, k, first);
        __syncthreads();
        for (int c = 0; c < min(DEPTH, k - first); c++)
#pragma unroll
            for (int i = 0; i < ROWS; i++)
#pragma unroll
                for (int j = 0; j < COLUMNS; j++) {
                    const real gap = left[c][band + i] - right[c][lane + 32 * j];
                    total[i][j] += gap * gap;
                }
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++)
#pragma unroll
        for (int j = 0; j < COLUMNS; j++) {
            const long long row = top + band + i, column = side + lane + 32 * j;
            if (row < n && column < m)
                out[(set * n + row) * m + column] =
                    finished(total[i][j], slack_a[set * n + row] + slack_b[set * m + column], root);
        }
}
