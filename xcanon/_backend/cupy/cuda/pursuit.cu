// The twin of `pursue`. One warp takes one direction of one data set, and its lanes share the rows.

constexpr int LANES = 32;

struct Direction {
    const real *z, *used;
    real *axis, *t, *labels;
    int n, k;
    real count;

    // The mean of label times row. With few columns, several lanes share each one.
    DEVICE void average() const {
        int width = LANES;
        while (width > 1 && width >= 2 * k) width /= 2;
        const int first = threadIdx.x / width, stride = LANES / width;
        __syncwarp();
        for (int left = 0; left < k; left += width) {
            const int j = left + threadIdx.x % width;
            const real* entry = z + first * k + j;
            real sum = 0;
            for (int i = first; j < k && i < n; i += stride, entry += stride * k) sum += used[i] > 0 ? labels[i] * *entry : 0;
            for (int gap = width; gap < LANES; gap *= 2) sum += __shfl_xor_sync(WARP, sum, gap);
            if (first == 0 && j < k) axis[j] = sum / count;
        }
        __syncwarp();
    }

    // Project each row on the axis, less its own vote. Returns one over the root mean square.
    DEVICE real project() const {
        real squares = 0;
        for (int i = threadIdx.x; i < n; i += LANES) {
            const real* row = z + (Index)i * k;
            real sum = 0, length = 0;
            for (int j = 0; j < k; j++) sum += row[j] * axis[j], length += row[j] * row[j];
            t[i] = used[i] > 0 ? sum - length / count * labels[i] : 0;
            squares += t[i] * t[i];
        }
        return sqrt(count / lane_sum<LANES>(squares));
    }
};

// `axes` holds the starts on entry. `work` has two vectors of n numbers for each direction.
extern "C" __global__ void pursue(const real* z, const real* used, const real* table, Index n,
                                  Index k, Index directions, Index steps, real* work, real* axes,
                                  real* above, real* below) {
    const Index at = blockIdx.x, set = at / directions;
    const real* own = table + 6 * (at % directions);
    const real centre = own[0], width = own[1], bend = own[2], damping = own[3];
    Direction d = {z + set * n * k, used + set * n, axes + at * k, work + 2 * at * n,
                   work + (2 * at + 1) * n, (int)n, (int)k, 0};
    for (int i = threadIdx.x; i < d.n; i += LANES) {
        d.count += d.used[i];
        d.labels[i] = 0;
    }
    d.count = lane_sum<LANES>(d.count);

    real unit = d.project();
    ROLLED for (Index step = 0; step < steps; step++) {
        real slope = 0, mean = 0;
        for (int i = threadIdx.x; i < d.n; i += LANES) {
            real u = (d.t[i] * unit - centre) / width;
            u = u > 1 ? 1 : u < -1 ? -1 : u;
            const real square = u * u;
            d.labels[i] = u * (1 - square * ((1 + bend) / 3 - bend / 5 * square));
            slope += d.used[i] * (1 - square) * (1 - bend * square);
            mean += d.used[i] * d.labels[i];
        }
        mean = lane_sum<LANES>(mean) / d.count;
        const real newton = damping * lane_sum<LANES>(slope) / (d.count * width) * unit;
        for (int i = threadIdx.x; i < d.n; i += LANES) d.labels[i] -= mean + newton * d.t[i];
        d.average();
        unit = d.project();
    }

    real ups = 0, downs = 0;
    for (int i = threadIdx.x; i < d.n; i += LANES) {
        const real up = d.t[i] * unit > own[5], down = d.t[i] * unit < own[4];
        d.labels[i] = up - down;
        ups += d.used[i] * up;
        downs += d.used[i] * down;
    }
    ups = lane_sum<LANES>(ups), downs = lane_sum<LANES>(downs);
    d.average();
    if (threadIdx.x == 0) above[at] = ups / d.count, below[at] = downs / d.count;
}
