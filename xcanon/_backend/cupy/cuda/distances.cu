// The twin of summed_differences in _core/distances.py.

constexpr int WARPS = 8, ROWS = 8, COLUMNS = 4;  // each thread holds ROWS x COLUMNS sums
constexpr int HEIGHT = WARPS * ROWS, BREADTH = 32 * COLUMNS, DEPTH = 16;

DEVICE real finished(real total, real slack, bool root) {
    if (total < slack) total = 0;
    return root ? sqrt(total) : total;
}

// Small data sets: a thread for each entry.
extern "C" __global__ void
by_entry(const real* a, const real* b, const real* slack_a, const real* slack_b, Index sets,
         Index n, Index m, Index k, Index root, real* out) {
    const Index entry = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (entry >= sets * n * m) return;
    const Index i = entry / m, j = i / n * m + entry % m;
    real total = 0;
    for (int c = 0; c < k; c++) {
        const real gap = a[i * k + c] - b[j * k + c];
        total += gap * gap;
    }
    out[entry] = finished(total, slack_a[i] + slack_b[j], root);
}

// Large ones: a block for each HEIGHT x BREADTH tile.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
by_tile(const real* a, const real* b, const real* slack_a, const real* slack_b, Index sets,
        Index n, Index m, Index k, Index root, real* out) {
    __shared__ alignas(16) real left[DEPTH][HEIGHT + 4];
    __shared__ alignas(16) real right[DEPTH][BREADTH + 4];
    const unsigned across = (m + BREADTH - 1) / BREADTH, down = (n + HEIGHT - 1) / HEIGHT;
    const Index set = blockIdx.x / across / down;
    const Index top = (Index)(blockIdx.x / across % down) * HEIGHT;
    const Index side = (Index)(blockIdx.x % across) * BREADTH;
    const int lane = threadIdx.x % 32, band = threadIdx.x / 32 * ROWS;
    a += (set * n + top) * k;
    b += (set * m + side) * k;

    real total[ROWS][COLUMNS] = {};
    for (Index first = 0; first < k; first += DEPTH) {
        __syncthreads();
        load_transposed(left, n - top, k - first, [&](int i, int c) { return a[i * k + first + c]; });
        load_transposed(right, m - side, k - first, [&](int i, int c) { return b[i * k + first + c]; });
        __syncthreads();
        const int depth = (int)min((Index)DEPTH, k - first);
        for (int c = 0; c < depth; c++)
            UNROLLED for (int i = 0; i < ROWS; i++)
                UNROLLED for (int j = 0; j < COLUMNS; j++) {
                    const real gap = left[c][band + i] - right[c][lane + 32 * j];
                    total[i][j] += gap * gap;
                }
    }
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int j = 0; j < COLUMNS; j++) {
            const Index row = top + band + i, column = side + lane + 32 * j;
            if (row < n && column < m)
                out[(set * n + row) * m + column] =
                    finished(total[i][j], slack_a[set * n + row] + slack_b[set * m + column], root);
        }
}
