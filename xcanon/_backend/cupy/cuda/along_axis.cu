// Reductions and short sorts along one axis of an array with any strides. Here `real` may also be
// an integer type or bool.

constexpr int BATCH = 4;  // loads that a thread has in flight

// The axis has n terms, `step` apart. Each place on the other axes, of which there are three,
// starts one line of terms.
struct Lines {
    Index count, middle, inner, outer_step, middle_step, inner_step, n, step;

    DEVICE Index start(unsigned line) const {
        if (inner == count) return line * inner_step;
        const unsigned rest = line / (unsigned)inner, outer = rest / (unsigned)middle;
        return outer * outer_step + (rest - outer * middle) * middle_step + (line - rest * inner) * inner_step;
    }
};

// A line is cut into `parts` of `height` terms, and neighbouring threads share a part.
struct Shares { Index parts, height, log2_lanes; };

// With `REPEATS`, a term may be joined twice, and otherwise 0 must change nothing.
template <class Total, bool REPEATS, class Result, class Term, class Join>
DEVICE void reduce(const real* x, Lines lines, Shares shares, Result* out, Term term, Join join) {
    const int lanes = 1 << shares.log2_lanes;
    const Index task = ((Index)blockIdx.x * blockDim.x + threadIdx.x) >> shares.log2_lanes;
    const bool wanted = task < lines.count * shares.parts;
    const unsigned part = shares.parts == 1 ? 0 : (unsigned)task / (unsigned)lines.count;
    const unsigned line = wanted ? task - part * lines.count : 0;
    const Index first = part * shares.height + (threadIdx.x & (lanes - 1)), step = lanes * lines.step;
    const real* at = x + lines.start(line);
    const Total nothing = REPEATS ? (Total)term(*at) : 0;

    Total total = nothing;
    at += first * lines.step;
    Index left = wanted ? min(lines.n, (part + 1) * shares.height) - first : 0;
    ROLLED for (; left > 0; left -= BATCH * lanes, at += BATCH * step) {
        real found[BATCH];
        UNROLLED for (int i = 0; i < BATCH; i++) found[i] = at[i * lanes < left ? i * step : 0];
        UNROLLED for (int i = 0; i < BATCH; i++) total = join(total, i * lanes < left ? (Total)term(found[i]) : nothing);
    }
    for (int gap = lanes / 2; gap; gap /= 2) total = join(total, (Total)__shfl_xor_sync(WARP, total, gap));
    if (wanted && (threadIdx.x & (lanes - 1)) == 0) out[line * shares.parts + part] = total;
}

// Floating-point numbers are summed in double, and others in 64-bit integers.
template <class T> struct Sum { typedef Index Total, Result; };
template <> struct Sum<float> { typedef double Total; typedef float Result; };
template <> struct Sum<double> { typedef double Total, Result; };
typedef Sum<real>::Total Wide;

// Each line gives a `Result`: the terms `TERM` of its entries v, joined as `JOIN` joins a and b.
#define REDUCTION(name, Result, Total, REPEATS, TERM, JOIN)                                       \
    extern "C" __global__ void name##_along(const real* x, Lines lines, Shares shares, double limit, Result* out) { \
        reduce<Total, REPEATS>(x, lines, shares, out, [&](real v) { return TERM; },               \
                               [](Total a, Total b) { return JOIN; });                            \
    }

REDUCTION(sum, Sum<real>::Result, Wide, false, v, a + b)
REDUCTION(squares, Sum<real>::Result, Wide, false, v * v, a + b)
REDUCTION(count_nonzero, Index, Index, false, v != 0, a + b)
REDUCTION(max, real, real, true, v, a > b || a != a ? a : b)
REDUCTION(min, real, real, true, v, a < b || a != a ? a : b)
REDUCTION(any, bool, int, false, v != 0, a | b)
REDUCTION(all, bool, int, true, v != 0, a & b)
REDUCTION(within, bool, int, true, v <= (real)limit && -v <= (real)limit, a & b)

// A thread finds the place of one entry by counting those that go before it. The order is stable,
// with NaN last. Either result may be null.
extern "C" __global__ void sort_along(const real* x, Lines lines, real* values, Index* order) {
    const Index entry = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (entry >= lines.count * lines.n) return;
    const int n = lines.n, i = entry % n;
    const real* at = x + lines.start(entry / n);
    const real own = at[i * lines.step];
    int place = 0;
    for (int j = 0; j < n; j++, at += lines.step) {
        const real other = *at;
        place += j < i ? other <= own || own != own : !(other >= own) && other == other;
    }
    if (values) values[entry - i + place] = own;
    if (order) order[entry - i + place] = i;
}
