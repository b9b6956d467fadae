// The quick route to an orthonormal basis: centre, factor, orient and apply.
// The twin of _core/factor.py and _core/orientation.py, compiled for one `real` and one P <= 32.
//
// A team of G lanes serves each data set, and lane j holds column j of every small matrix in
// registers. All teams of a warp take the same branches; one with nothing to do discards its work.

constexpr int G = P <= 4 ? 4 : P <= 8 ? 8 : P <= 16 ? 16 : 32;
constexpr int THREADS = 128;
constexpr int ROWS = 8;         // in a tile
constexpr int MOST_TIES = 256;  // beyond this, the portable walk is quicker
constexpr unsigned WARP = 0xffffffffu;

// Shared memory is read 16 bytes at a time. The padding keeps rows and teams on different banks.
constexpr int PACK = 16 / sizeof(real);
constexpr int BANKS = 128 / sizeof(real);
constexpr int STRIDE = G + PACK;
constexpr int USED = (G > ROWS ? G : ROWS) * STRIDE;
constexpr int BOARD = (USED + BANKS - 1) / BANKS * BANKS + (G < BANKS ? G : PACK);
struct alignas(16) Pack { real at[PACK]; };

struct Limits { real one_pass, drift, floor, rtol, rounding, tie, tie_cap, clear, gain; };

struct Moments {
    real gram[P], squares;
    double sum;  // an error in the mean would move rows off their ties
};

struct Frame {
    real transform[P], shift, mean, length, whole;  // `whole` is the uncentred length
    int rough, doubtful;
};

#define UNROLLED _Pragma("unroll")
#define DEVICE __device__ __forceinline__

DEVICE real from_lane(real value, int lane) { return __shfl_sync(WARP, value, lane, G); }

DEVICE real team_sum(real value) {
    UNROLLED for (int step = G / 2; step; step /= 2) value += __shfl_xor_sync(WARP, value, step, G);
    return value;
}

struct Team {
    const real* x;  // the data set
    real* board;    // shared memory, for a tile of rows or a P x P matrix
    long long set, n;
    int j, slot;
    bool wanted;    // false for the spare teams of the last block

    // Each data set has `slots` teams, which share its rows.
    DEVICE Team(const real* data, long long sets, long long rows, int slots) {
        __shared__ Pack boards[THREADS / G * BOARD / PACK];
        long long team = (long long)blockIdx.x * (THREADS / G) + threadIdx.x / G;
        wanted = team < sets * slots;
        if (!wanted) team = 0;
        set = slots == 1 ? team : team / slots;
        slot = team - set * slots;
        n = rows;
        x = data + set * n * P;
        j = threadIdx.x % G;
        board = (real*)boards + threadIdx.x / G * BOARD;
    }

    template <int N> DEVICE void post(const real (&column)[N]) const {
        __syncwarp();
        UNROLLED for (int i = 0; i < N; i++) board[i * STRIDE + j] = column[i];
        __syncwarp();
    }

    DEVICE void read(int i, real (&row)[P]) const {
        UNROLLED for (int a = 0; a < P; a += PACK) {
            Pack pack = *(const Pack*)(board + i * STRIDE + a);
            UNROLLED for (int c = 0; c < PACK; c++) if (a + c < P) row[a + c] = pack.at[c];
        }
    }

    DEVICE real row_times(int i, const real (&column)[P]) const {
        real row[P], total = 0;
        read(i, row);
        UNROLLED for (int a = 0; a < P; a++) total += row[a] * column[a];
        return total;
    }

    // Post `count` centred rows from `first` on, a tile at a time, with zeros past the end.
    template <class Use>
    DEVICE void each_tile(long long first, int count, real shift, real mean, Use use) const {
        const real* own = x + first * P + j;
        const int present = j < P ? (int)min((long long)count, n - first) : 0;
        real next[ROWS], y[ROWS];
        UNROLLED for (int i = 0; i < ROWS; i++) next[i] = i < present ? own[i * P] : 0;
        for (int at = 0; at < count; at += ROWS) {
            UNROLLED for (int i = 0; i < ROWS; i++) {
                y[i] = at + i < present ? next[i] - shift - mean : 0;
                next[i] = at + ROWS + i < present ? own[(at + ROWS + i) * P] : 0;
            }
            post(y);
            use(y, at, present);
        }
    }

    DEVICE real guess_mean() const {
        real total = 0;
        UNROLLED for (int i = 0; i < ROWS; i++) total += j < P ? x[n * i / ROWS * P + j] : 0;
        return total / ROWS;
    }

    // Of the shifted rows or, in the second pass, of the basis that `frame` gives.
    template <bool SECOND>
    DEVICE Moments moments(const Frame& frame, long long first, int count) const {
        Moments m = {};
        each_tile(first, count, frame.shift, SECOND ? frame.mean : 0, [&](real (&y)[ROWS], int, int) {
            if (SECOND) {
                UNROLLED for (int i = 0; i < ROWS; i++) y[i] = row_times(i, frame.transform);
                post(y);
            }
            // Each tile is summed apart, so that no sum has many terms.
            UNROLLED for (int a = 0; a < P; a += PACK) {
                real part[PACK] = {};
                UNROLLED for (int i = 0; i < ROWS; i++) {
                    const Pack pack = *(const Pack*)(board + i * STRIDE + a);
                    UNROLLED for (int c = 0; c < PACK; c++) part[c] += pack.at[c] * y[i];
                }
                UNROLLED for (int c = 0; c < PACK; c++) if (a + c < P) m.gram[a + c] += part[c];
            }
            real sum = 0, squares = 0;
            UNROLLED for (int i = 0; i < ROWS; i++) {
                sum += y[i];
                squares += y[i] * y[i];
            }
            m.sum += sum;
            m.squares += squares;
        });
        return m;
    }

    // Multiply the triangular `t` by the inverse Cholesky factor of `gram`.
    DEVICE void eliminate(real (&gram)[P], real (&t)[P]) const {
        UNROLLED for (int s = 0; s < P; s++) {
            const real inverse = 1 / sqrt(from_lane(gram[s], s));
            const real r = j > s ? gram[s] * inverse : 0;
            UNROLLED for (int i = s + 1; i < P; i++) gram[i] -= from_lane(r, i) * r;
            UNROLLED for (int i = 0; i <= s; i++) {
                const real pivot = from_lane(t[i], s) * inverse;
                t[i] = j == s ? pivot : t[i] - r * pivot;
            }
        }
    }

    // The sum of squares of row j of the transform, which stays posted.
    DEVICE real row_squares(const Frame& frame) const {
        real row[P], total = 0;
        post(frame.transform);
        read(j < P ? j : 0, row);
        UNROLLED for (int a = 0; a < P; a++) total += row[a] * row[a];
        return j < P ? total : 0;
    }

    DEVICE bool has_full_rank(const Frame& frame, real squares, const Limits& limits) const {
        const real noise = limits.rtol * frame.length + limits.rounding * frame.whole;
        return team_sum(noise * noise * squares) < 1;
    }

    DEVICE void first_pass(Frame& frame, Moments m, const Limits& limits) const {
        const real sum = m.sum;
        frame.mean = sum / n;
        const real squares = m.squares - sum * frame.mean, location = frame.shift + frame.mean;
        frame.length = sqrt(squares);
        frame.whole = sqrt(squares + n * location * location);
        UNROLLED for (int a = 0; a < P; a++) {
            m.gram[a] -= from_lane(sum, a) * frame.mean;
            frame.transform[a] = a == j;
        }
        eliminate(m.gram, frame.transform);
        const real size = row_squares(frame);
        const bool in_range = squares * limits.drift > m.squares && squares > limits.floor;
        const bool all_in_range = team_sum(j < P && !in_range) == 0;
        const real condition = team_sum(m.squares * size) - (P - 2);
        frame.doubtful = !(has_full_rank(frame, size, limits) && all_in_range);
        frame.rough = condition > limits.one_pass && !frame.doubtful;
    }

    DEVICE void second_pass(Frame& frame, Moments m, const Limits& limits) const {
        real error = 0;
        UNROLLED for (int a = 0; a < P; a++) {
            if (!frame.rough) m.gram[a] = a == j;  // which changes no bit of the transform
            error += (m.gram[a] - (a == j)) * (m.gram[a] - (a == j));
        }
        eliminate(m.gram, frame.transform);
        const bool near_identity = team_sum(error) < 0.25f;
        frame.doubtful |= !(has_full_rank(frame, row_squares(frame), limits) && near_identity);
    }

    // Reflect until the lanes' rows `z` are triangular, and the rows `t` of the transform with
    // them. Returns the first lane whose row is a tie, or P. Entries of z that the triangle no
    // longer needs hold the row's coefficients on the earlier pivots, times their noise.
    DEVICE int reflect(real (&z)[P], real (&t)[P], real noise, real cap) const {
        int tie = P;
        UNROLLED for (int s = 0; s < P; s++) {
            real pivot[P], residual = 0;
            const real own = from_lane(noise, s);
            real allowed = own * own;
            UNROLLED for (int c = 0; c < P; c++) {
                pivot[c] = from_lane(z[c], s);
                (c < s ? allowed : residual) += pivot[c] * pivot[c];
            }
            if (tie == P && !(residual > min(allowed, cap))) tie = s;
            const real norm = sqrt(residual), sign = copysign((real)1, pivot[s]);
            const real half_square = norm * (norm + abs(pivot[s])), scale = 1 / half_square;
            const real per_norm = (norm + abs(pivot[s])) * scale;
            pivot[s] += sign * norm;
            real along_z = 0, along_t = 0;
            UNROLLED for (int c = s; c < P; c++) {
                along_z += pivot[c] * z[c];
                along_t += pivot[c] * t[c];
            }
            UNROLLED for (int c = s; c < P; c++) {
                z[c] -= along_z * scale * pivot[c];
                t[c] -= along_t * scale * pivot[c];
            }
            t[s] *= -sign;
            const real coefficient = -sign * z[s] * per_norm;
            UNROLLED for (int c = 0; c < s; c++) z[c] -= coefficient * pivot[c];
            z[s] = -coefficient * own;
        }
        return tie;
    }

    // Turn the transform to give W. Lane j takes the j-th pivot; after a tie, all start again
    // without that row. In float32 a large batch nearly always holds a tie by chance, and one
    // trip to the portable walk would take longer than this kernel.
    DEVICE void orient(Frame& frame, const Limits& limits) const {
        const real size = row_squares(frame);
        const real typical = team_sum(frame.whole * frame.whole * size) / n;
        const real growth = team_sum(frame.length * frame.length * size) / P;
        const int own = j < P ? j : 0;
        for (int ties = 0, skipped = 0, done = false; __any_sync(WARP, !done);) {
            const real* row = x + (n - 1 - own - skipped) * P;
            real t[P], z[P] = {}, squares = 0;
            UNROLLED for (int a = 0; a < P; a++) {
                const real y = row[a] - from_lane(frame.shift, a) - from_lane(frame.mean, a);
                read(a, t);
                UNROLLED for (int c = 0; c < P; c++) z[c] += y * t[c];
            }
            UNROLLED for (int c = 0; c < P; c++) squares += z[c] * z[c];
            read(own, t);
            const real noise = limits.tie * sqrt(max(typical, growth * squares));
            const int tie = reflect(z, t, noise, limits.tie_cap * limits.tie_cap / n);

            // Storing in every round, if only the old values, stops the compiler from putting off
            // the work on t and holding all the pivots meanwhile.
            read(own, z);
            __syncwarp();
            const bool found = tie == P && !done;
            UNROLLED for (int c = 0; c < P; c++) board[j * STRIDE + c] = found ? t[c] : z[c];
            __syncwarp();
            frame.doubtful |= !done && !found && (ties == MOST_TIES || ties == n - P);
            done |= found || frame.doubtful;
            ties += !done;
            skipped += !done && own >= tie;
        }
        UNROLLED for (int a = 0; a < P; a++) frame.transform[a] = j < P ? board[a * STRIDE + j] : 0;
    }

    DEVICE void finish(Frame& frame, const Limits& limits, bool oriented, bool* doubtful) const {
        if (oriented) orient(frame, limits);
        UNROLLED for (int a = 0; a < P; a++) frame.transform[a] *= limits.gain;
        if (wanted && j == 0) doubtful[set] = frame.doubtful;
    }

    DEVICE void apply(const Frame& frame, long long first, int count, real* out) const {
        real* own = out + (set * n + first) * P + j;
        each_tile(first, count, frame.shift, frame.mean, [&](real (&)[ROWS], int at, int present) {
            UNROLLED for (int i = 0; i < ROWS; i++) {
                const real z = row_times(i, frame.transform);
                if (wanted && at + i < present) own[(at + i) * P] = z;
            }
        });
    }
};

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)

#if !SPLIT

// Short data sets: one team does everything, and the cache serves all reads but the first.
KERNEL whole(const real* x, long long sets, long long n, Limits limits, int oriented, real* out,
             bool* doubtful) {
    const Team team(x, sets, n, 1);
    Frame frame;
    frame.shift = team.guess_mean();
    team.first_pass(frame, team.moments<false>(frame, 0, n), limits);
    if (__any_sync(WARP, frame.rough))
        team.second_pass(frame, team.moments<true>(frame, 0, n), limits);
    team.finish(frame, limits, oriented, doubtful);
    team.apply(frame, 0, n, out);
}

#else

// Long data sets: `slots` teams each take `rounds` runs of `run` rows, and add them up in double
// precision. The host sums the slots, of shape (P + 2, G), between kernels.
template <bool SECOND>
DEVICE void accumulate(const Team& team, const Frame& frame, int slots, int rounds, int run,
                       double* sums) {
    double* own = sums + (team.set * slots + team.slot) * (P + 2) * G + team.j;
    for (int round = 0; round < rounds; round++) {
        const Moments m = team.moments<SECOND>(frame, ((long long)round * slots + team.slot) * run, run);
        if (!team.wanted) continue;
        UNROLLED for (int a = 0; a < P + 2; a++)
            own[a * G] = (round ? own[a * G] : 0) + (a < P ? m.gram[a] : a == P ? m.sum : m.squares);
    }
}

DEVICE Moments summed(const Team& team, const double* sums) {
    const double* own = sums + team.set * (P + 2) * G + team.j;
    Moments m;
    UNROLLED for (int a = 0; a < P; a++) m.gram[a] = own[a * G];
    m.sum = own[P * G];
    m.squares = own[(P + 1) * G];
    return m;
}

KERNEL first_sums(const real* x, long long sets, long long n, int slots, int rounds, int run,
                  double* sums) {
    const Team team(x, sets, n, slots);
    Frame frame;
    frame.shift = team.guess_mean();
    accumulate<false>(team, frame, slots, rounds, run, sums);
}

KERNEL first_factor(const real* x, long long sets, long long n, Limits limits, const double* sums,
                    Frame* frames) {
    const Team team(x, sets, n, 1);
    Frame frame;
    frame.shift = team.guess_mean();
    team.first_pass(frame, summed(team, sums), limits);
    if (team.wanted) frames[team.set * G + team.j] = frame;
}

KERNEL second_sums(const real* x, long long sets, long long n, int slots, int rounds, int run,
                   const Frame* frames, double* sums) {
    const Team team(x, sets, n, slots);
    if (!__any_sync(WARP, frames[team.set * G].rough)) return;
    const Frame frame = frames[team.set * G + team.j];
    accumulate<true>(team, frame, slots, rounds, run, sums);
}

KERNEL second_factor(const real* x, long long sets, long long n, Limits limits, int oriented,
                     const double* sums, Frame* frames, bool* doubtful) {
    const Team team(x, sets, n, 1);
    Frame frame = frames[team.set * G + team.j];
    frame.doubtful |= !team.wanted;  // a spare team may read a frame that is being written
    if (__any_sync(WARP, frame.rough)) team.second_pass(frame, summed(team, sums), limits);
    team.finish(frame, limits, oriented, doubtful);
    if (team.wanted) frames[team.set * G + team.j] = frame;
}

KERNEL apply(const real* x, long long sets, long long n, int slots, int run, const Frame* frames,
             real* out) {
    const Team team(x, sets, n, slots);
    const Frame frame = frames[team.set * G + team.j];
    team.apply(frame, (long long)team.slot * run, run, out);
}

#endif
