// The nearest manifold to each row: the twin of `nearest` in _classify/manifolds/nearest.py, for any number of
// variables. Rows are (sets, n, p), and each set has its own c manifolds of r axes.

constexpr int THREADS = 128, DEPTH = 32, DIRECTIONS = 16;
constexpr Index UNDECIDED = -2;

// A point is the sum of two parts, of which the second may be null.
DEVICE real minus(real x, const real* high, const real* low, Index at) {
    return low ? x - high[at] - low[at] : x - high[at];
}

// The length of each row of a whitening matrix: what a unit of that variable becomes.
extern "C" __global__ void row_lengths(const real* whiten, Index rows, Index p, real* lengths) {
    const Index row = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    real peak = 0, total = 0;
    for (Index k = 0; k < p; k++) peak = max(peak, abs(whiten[row * p + k]));
    for (Index k = 0; k < p; k++) total += (whiten[row * p + k] / peak) * (whiten[row * p + k] / peak);
    lengths[row] = peak * sqrt(total);
}

// With one covariance, one product compares all the manifolds. A thread takes a row, and labels it
// UNDECIDED if rounding could change the winner.
extern "C" __global__ void __launch_bounds__(THREADS)
by_one_product(const real* x, Index n, Index p, Index c, Index r, const real* centre,
               const real* centre_low, const real* stacked, const real* constant,
               const real* reach, const real* per_unit, real eps, real tiny, Index* labels) {
    __shared__ alignas(16) real rows[DEPTH][THREADS + 4];
    __shared__ alignas(16) real directions[DEPTH][DIRECTIONS + 4];
    const unsigned blocks = (n + THREADS - 1) / THREADS;
    const Index set = blockIdx.x / blocks, top = (Index)(blockIdx.x % blocks) * THREADS;
    const int count = (r + 1) * c, each = r + 1;
    x += (set * n + top) * p;
    stacked += set * count * p;

    real squares = 0, captured = 0, most_captured = 0, best = 0, second = 0, check = 0;
    int manifold = 0, axis = 0, label = 0;
    ROLLED for (int from = 0; from < count; from += DIRECTIONS) {
        real product[DIRECTIONS] = {};
        ROLLED for (Index first = 0; first < p; first += DEPTH) {
            __syncthreads();
            if (from == 0 || p > DEPTH)
                load_transposed(rows, n - top, p - first, [&](int i, int k) {
                    return minus(x[i * p + first + k], centre, centre_low, set * p + first + k);
                });
            // `stacked` runs axis by axis, and the loop below manifold by manifold.
            load_transposed(directions, count - from, p - first, [&](int i, int k) {
                return stacked[((from + i) % each * c + (from + i) / each) * p + first + k];
            });
            __syncthreads();
            const int depth = (int)min((Index)DEPTH, p - first);
            for (int k = 0; k < depth; k++) {
                const real y = rows[k][threadIdx.x];
                UNROLLED for (int i = 0; i < DIRECTIONS; i++) product[i] += y * directions[k][i];
                if (from > 0) continue;
                const real term = per_unit ? y * per_unit[set * p + first + k] : y;
                squares += term * term;
            }
        }
        UNROLLED for (int i = 0; i < DIRECTIONS; i++) {
            if (manifold == c) break;
            if (axis++ < r) {
                captured += product[i] * product[i];
                continue;
            }
            const real gain = captured + product[i] - constant[set * c + manifold];
            if (manifold == 0 || gain > best) second = best, best = gain, label = manifold;
            else if (manifold == 1 || gain > second) second = gain;
            check += gain - gain;  // NaN if a gain is not finite, which comparisons would hide
            most_captured = max(most_captured, captured);
            captured = 0, axis = 0, manifold++;
        }
    }
    const real size = sqrt(most_captured) + reach[set];
    const real error = 16 * eps * (sqrt(squares) + reach[set]) * size + tiny / eps;
    const bool clear = check == 0 && (c == 1 || second < best - error);
    if (top + threadIdx.x < n) labels[set * n + top + threadIdx.x] = clear ? label : UNDECIDED;
}

DEVICE real warp_max(real value) {
    UNROLLED for (int step = 16; step; step /= 2) value = max(value, __shfl_xor_sync(WARP, value, step));
    return value;
}

// From the residuals themselves. A warp takes a row: every row, or with `screened` the UNDECIDED.
// There are `metrics` whitening matrices in a set: none, one or c. Each warp has 2 p + r + c
// numbers of `scratch`.
extern "C" __global__ void __launch_bounds__(32)
by_residuals(const real* x, Index sets, Index n, Index p, Index c, Index r, Index metrics,
             Index screened, const real* offsets, const real* offsets_low, const real* whiten,
             const real* per_unit, const real* axes, const real* log_det, real eps, real* scratch,
             Index* labels) {
    const int lane = threadIdx.x;
    real* y = scratch + blockIdx.x * (2 * p + r + c);
    real *z = metrics ? y + p : y, *along = y + 2 * p, *lowest = along + r;

    ROLLED for (Index top = (Index)blockIdx.x * 32; top < sets * n; top += (Index)gridDim.x * 32) {
        const bool open = top + lane < sets * n && (!screened || labels[top + lane] == UNDECIDED);
        Index row = top;
        ROLLED for (unsigned left = __ballot_sync(WARP, open); left; left >>= 1, row++) {
            if (!(left & 1)) continue;
            const Index set = row / n;
            const real* own = x + row * p;

            // The row gets a unit of length that keeps its squares in range.
            real unit = 0;
            for (Index k = lane; k < p; k += 32) {
                real furthest = 0, longest = !metrics;
                for (Index j = 0; j < c; j++) furthest = max(furthest, abs(offsets[(set * c + j) * p + k]));
                for (Index j = 0; j < metrics; j++) longest = max(longest, per_unit[(set * metrics + j) * p + k]);
                unit = max(unit, (abs(own[k]) + furthest) * longest);
            }
            unit = warp_max(unit);
            if (metrics || unit == 0) unit += 1;

            real least = 0;
            bool unknown = false;
            ROLLED for (Index j = 0; j < c; j++) {
                const Index manifold = set * c + j, metric = set * metrics + (metrics > 1 ? j : 0);
                const real* q = axes + manifold * p * r;
                real magnitude = 0, score = 0;
                __syncwarp();
                for (Index k = lane; k < p; k += 32) {
                    y[k] = minus(own[k], offsets, offsets_low, manifold * p + k) / unit;
                    const real term = metrics ? y[k] * per_unit[metric * p + k] : y[k];
                    magnitude += term * term;
                }
                __syncwarp();
                for (Index k = lane; metrics && k < p; k += 32) {
                    real total = 0;
                    for (Index i = 0; i < p; i++) total += y[i] * whiten[(metric * p + i) * p + k];
                    z[k] = total;
                }
                __syncwarp();
                for (Index a = lane; a < r; a += 32) {
                    real total = 0;
                    for (Index k = 0; k < p; k++) total += z[k] * q[k * r + a];
                    along[a] = total;
                }
                __syncwarp();
                for (Index k = lane; k < p; k += 32) {
                    real fitted = 0;
                    for (Index a = 0; a < r; a++) fitted += along[a] * q[k * r + a];
                    score += (z[k] - fitted) * (z[k] - fitted);
                }
                score = lane_sum<32>(score);
                magnitude = sqrt(lane_sum<32>(magnitude));
                const real slack = 2 * eps * magnitude * (2 * sqrt(score) + 2 * eps * magnitude);
                if (log_det) score += log_det[manifold] / unit / unit;
                least = j == 0 ? score + slack : min(least, score + slack);
                unknown |= score + slack != score + slack;
                if (lane == 0) lowest[j] = score - slack + (score - score);  // NaN if it is infinite
            }
            if (lane > 0) continue;
            Index label = -1;
            for (Index j = c - 1; j >= 0 && !unknown; j--) if (lowest[j] <= least) label = j;
            labels[row] = label;
        }
    }
}
