// Cholesky QR of each centred data set, and the rotation of its basis to W: the twin of the fast
// path in _core/factor.py and of _core/orientation.py, for up to WIDTH variables.
//
// A team of WIDTH threads of one warp serves a data set, or a share of its rows. Lane j works on
// column j of each small matrix. All teams of a warp reach the same barriers, so a team with
// nothing to do repeats some work and discards it.

constexpr int THREADS = 64;
constexpr int TILE = 8;         // rows that a team holds at a time
constexpr int RUN = 512;        // rows in one partial sum: equal rows all round the same way
constexpr int MOST_TIES = 256;  // with more, the portable search for pivots is quicker

// A row of a tile is read 16 bytes at a time.
constexpr int PACK = 16 / sizeof(real);
struct alignas(16) Pack { real at[PACK]; };

// A team's shared memory. The spare columns spread rows and teams over the banks.
struct alignas(16) Workspace {
    real tile[TILE][WIDTH];
    real square[WIDTH][WIDTH + 1];     // a Gram matrix; later, the last rows of the basis
    real transform[WIDTH][WIDTH + 1];  // from centred rows to the basis
    real spare[PACK];
};

struct Limits { real one_pass, drift, floor, rtol, rounding, tie, tie_cap, clear, gain; };

struct Team {
    Workspace& shared;
    const real* x;        // the data set
    Index set, n, first;  // `first` is the first row of this team's share
    int p, j, slot, share;
    bool wanted;          // false for the spare teams of the last block

    // Of this lane's variable. `whole` is its length before centring.
    real shift = 0, mean = 0, length = 0, whole = 0;
    double sum = 0;  // an error in the mean would move rows off their ties
    bool second_pass = false, needs_fallback = false;

    DEVICE Team(Workspace* workspaces, const real* data, Index sets, Index rows, int columns,
                Index slots)
        : shared(workspaces[threadIdx.x / WIDTH]), n(rows), p(columns), j(threadIdx.x % WIDTH) {
        Index team = (Index)blockIdx.x * (THREADS / WIDTH) + threadIdx.x / WIDTH;
        wanted = team < sets * slots;
        if (!wanted) team = 0;
        set = slots == 1 ? team : team / slots;
        slot = team - set * slots;
        share = slots == 1 ? n : ((n - 1) / slots / TILE + 1) * TILE;
        first = (Index)slot * share;
        x = data + set * n * p;

        // Differences from a point near the mean are exact where an offset is large.
        if (j < p) UNROLLED for (int i = 0; i < TILE; i++) shift += x[n * i / TILE * p + j] / TILE;
        reset_transform();
    }

    DEVICE static real from_lane(real value, int lane) {
        return __shfl_sync(WARP, value, lane, WIDTH);
    }

    DEVICE void reset_transform() {
        __syncwarp();
        for (int a = 0; a < WIDTH; a++) shared.transform[a][j] = a == j && j < p;
        __syncwarp();
    }

    // Passes over the rows

    DEVICE void post(const real (&column)[TILE]) {
        __syncwarp();
        UNROLLED for (int i = 0; i < TILE; i++) shared.tile[i][j] = column[i];
        __syncwarp();
    }

    // Post the centred rows of this team's share, a tile at a time, with zeros past their end.
    // `use` gets this lane's column of the tile, the tile's place and how many rows are left.
    template <class Use>
    DEVICE void each_tile(Use use) {
        const int rows = (int)min((Index)share, n - first), present = j < p ? rows : 0;
        const real* own = x + first * p + j;
        real next[TILE], y[TILE];
        UNROLLED for (int i = 0; i < TILE; i++) next[i] = i < present ? own[i * p] : 0;
        ROLLED for (int at = 0; at < share; at += TILE) {
            UNROLLED for (int i = 0; i < TILE; i++) {
                y[i] = at + i < present ? next[i] - shift - mean : 0;
                next[i] = at + TILE + i < present ? own[(at + TILE + i) * p] : 0;
            }
            post(y);
            use(y, at, rows - at);
        }
    }

    // The posted tile times a column.
    DEVICE void multiply(const real (&column)[WIDTH], real (&product)[TILE]) const {
        UNROLLED for (int i = 0; i < TILE; i++) product[i] = 0;
        UNROLLED for (int a = 0; a < WIDTH; a += PACK) {
            if (a >= p) break;
            UNROLLED for (int i = 0; i < TILE; i++) {
                const Pack pack = *(const Pack*)&shared.tile[i][a];
                UNROLLED for (int c = 0; c < PACK; c++) product[i] += pack.at[c] * column[a + c];
            }
        }
    }

    // The Gram matrix and column sums of the shifted rows or, in the second pass, of the basis.
    DEVICE void moments(bool of_basis) {
        real column[WIDTH], gram[WIDTH] = {};
        UNROLLED for (int a = 0; a < WIDTH; a++) {
            column[a] = shared.transform[a][j];
            shared.square[a][j] = 0;
        }
        sum = 0;
        each_tile([&](real (&y)[TILE], int at, int) {
            if (of_basis) {
                multiply(column, y);
                post(y);
            }
            // Each tile is summed apart, and then each run, so that no sum has many terms.
            UNROLLED for (int a = 0; a < WIDTH; a += PACK) {
                if (a >= p) break;
                real part[PACK] = {};
                UNROLLED for (int i = 0; i < TILE; i++) {
                    const Pack pack = *(const Pack*)&shared.tile[i][a];
                    UNROLLED for (int c = 0; c < PACK; c++) part[c] += pack.at[c] * y[i];
                }
                UNROLLED for (int c = 0; c < PACK; c++) gram[a + c] += part[c];
            }
            real part = 0;
            UNROLLED for (int i = 0; i < TILE; i++) part += y[i];
            sum += part;
            if ((at + TILE) % RUN == 0 || at + TILE >= share) {
                UNROLLED for (int a = 0; a < WIDTH; a++) {
                    shared.square[a][j] += gram[a];
                    gram[a] = 0;
                }
            }
        });
    }

    // Moments lie in memory as p + 1 rows: the Gram matrix, then the column sums.
    DEVICE void store_moments(double* moments) const {
        if (!wanted || j >= p) return;
        for (int a = 0; a < p; a++) moments[a * p + j] = shared.square[a][j];
        moments[p * p + j] = sum;
    }

    DEVICE void load_moments(const double* moments) {
        for (int a = 0; a < WIDTH; a++) shared.square[a][j] = a < p && j < p ? moments[a * p + j] : 0;
        sum = j < p ? moments[p * p + j] : 0;
    }

    // The factorisation

    // Multiply the transform by the inverse of the Gram matrix's Cholesky factor R. Row s of R is
    // left in row s of the square, times its pivot.
    DEVICE void eliminate() {
        ROLLED for (int s = 0; s < p; s++) {
            __syncwarp();
            if (j <= s || j >= p) continue;
            const real ratio = shared.square[s][j] / shared.square[s][s];
            for (int i = s + 1; i <= j; i++) shared.square[i][j] -= ratio * shared.square[s][i];
            for (int i = 0; i <= s; i++) shared.transform[i][j] -= ratio * shared.transform[i][s];
        }
        __syncwarp();
        if (j < p) {
            const real inverse = 1 / sqrt(shared.square[j][j]);
            for (int i = 0; i <= j; i++) shared.transform[i][j] *= inverse;
        }
        __syncwarp();
    }

    // The squared Frobenius norm of the transform, from columns scaled by each lane's `scale`.
    DEVICE real amplification(real scale) const {
        real total = 0;
        for (int c = j; c < p; c++) {
            const real entry = scale * shared.transform[j][c];
            total += entry * entry;
        }
        return lane_sum<WIDTH>(total);
    }

    // One Cholesky pass on the moments, and the decision on what must follow it.
    DEVICE void factor(bool of_basis, const Limits& limits) {
        const real raw = shared.square[j][j];
        bool sound;
        if (of_basis) {
            real error = 0;
            for (int a = 0; a < p && j < p; a++) {
                if (!second_pass) shared.square[a][j] = a == j;  // which changes no bit
                error += (shared.square[a][j] - (a == j)) * (shared.square[a][j] - (a == j));
            }
            sound = lane_sum<WIDTH>(error) < (real)0.25;
        } else {
            mean = (real)sum / n;
            for (int a = 0; a < p; a++) shared.square[a][j] -= from_lane(sum, a) * mean;
            const real squares = shared.square[j][j], location = shift + mean;
            length = sqrt(squares);
            whole = sqrt(squares + n * location * location);
            const bool in_range = squares * limits.drift > raw && squares > limits.floor;
            sound = lane_sum<WIDTH>(j < p && !in_range) == 0;
        }
        eliminate();
        const bool full_rank = amplification(limits.rtol * length + limits.rounding * whole) < 1;
        const real condition = amplification(sqrt(raw)) - (p - 2);
        needs_fallback |= !(sound && full_rank);
        second_pass = condition > limits.one_pass && !needs_fallback;
    }

    // Write R, or in the second pass multiply what was written by R.
    DEVICE void update_loadings(bool of_basis, real* loadings) const {
        if (!wanted || j >= p) return;
        for (int s = 0; s < p; s++) {
            real total = !of_basis && s <= j ? shared.square[s][j] : 0;
            for (int k = s; of_basis && k <= j; k++) total += shared.square[s][k] * loadings[k * p + j];
            loadings[s * p + j] = total / sqrt(shared.square[s][s]);
        }
    }

    // The orientation

    // Householder QR of the square, whose column j is the candidate for pivot j. Returns the first
    // candidate that is a tie, or p. Reflector s is left below the diagonal of column s, with its
    // first entry in lane s's `head`. Above the diagonal are the candidate's coefficients on the
    // earlier pivots, times their noise.
    DEVICE int reflect(real noise, real cap, real& head, real& half_square) {
        int tie = p;
        ROLLED for (int s = 0; s < p; s++) {
            __syncwarp();
            const real own = from_lane(noise, s), top = shared.square[s][s];
            real allowed = own * own, residual = 0;
            for (int c = 0; c < s; c++) allowed += shared.square[c][s] * shared.square[c][s];
            for (int c = s; c < p; c++) residual += shared.square[c][s] * shared.square[c][s];
            if (tie == p && !(residual > min(allowed, cap))) tie = s;
            const real norm = copysign(sqrt(residual), top), first_entry = top + norm;
            if (j == s) head = first_entry, half_square = norm * first_entry;
            if (j <= s || j >= p) continue;

            real along = first_entry * shared.square[s][j];
            for (int c = s + 1; c < p; c++) along += shared.square[c][s] * shared.square[c][j];
            along /= norm * first_entry;
            for (int c = s + 1; c < p; c++) shared.square[c][j] -= along * shared.square[c][s];
            const real coefficient = (along * first_entry - shared.square[s][j]) / norm;
            for (int c = 0; c < s; c++) shared.square[c][j] -= coefficient * shared.square[c][s];
            shared.square[s][j] = -coefficient * own;
        }
        return tie;
    }

    // Take the last rows of the basis as pivots. After a tie, start again without that row: a large
    // float32 batch nearly always holds a tie by chance, and one trip to the portable route would
    // take longer than this kernel.
    DEVICE void select_pivots(const Limits& limits, real& head, real& half_square) {
        const real typical = amplification(whole) / n, growth = amplification(length) / p;
        const int own = j < p ? j : 0;
        ROLLED for (int ties = 0, skipped = 0, done = false; __any_sync(WARP, !done);) {
            const real* row = x + (n - 1 - own - skipped) * p;
            for (int a = 0; a < p; a++)
                shared.square[a][j] = row[a] - from_lane(shift, a) - from_lane(mean, a);
            real squares = 0;
            for (int c = p - 1; c >= 0; c--) {  // in place, since the transform is triangular
                real z = 0;
                for (int a = 0; a <= c; a++) z += shared.square[a][j] * shared.transform[a][c];
                shared.square[c][j] = z;
                squares += z * z;
            }
            const real noise = limits.tie * sqrt(max(typical, growth * squares));
            const int tie = reflect(noise, limits.tie_cap * limits.tie_cap / n, head, half_square);
            __syncwarp();
            needs_fallback |= tie < p && (ties == MOST_TIES || ties == n - p);
            done = tie == p || needs_fallback;
            ties += !done;
            skipped += !done && own >= tie;
        }
    }

    // Multiply the transform by the rotation that `select_pivots` found. Lane j takes row j.
    DEVICE void rotate(real head, real half_square) {
        real (&row)[WIDTH + 1] = shared.transform[j];
        ROLLED for (int s = 0; s < p; s++) {
            const real first_entry = from_lane(head, s), divisor = from_lane(half_square, s);
            if (j >= p) continue;
            real along = first_entry * row[s];
            for (int c = s + 1; c < p; c++) along += shared.square[c][s] * row[c];
            along /= divisor;
            for (int c = s + 1; c < p; c++) row[c] -= along * shared.square[c][s];
            row[s] = (along * first_entry - row[s]) * copysign((real)1, first_entry);
        }
        __syncwarp();
    }

    // Results

    DEVICE void store_transform(real* out) const {
        for (int a = 0; a < p && wanted && j < p; a++) out[(set * p + a) * p + j] = shared.transform[a][j];
    }

    // Write this team's rows of the basis, or their sums of squares.
    DEVICE void apply(real gain, real* basis, real* leverage) {
        real column[WIDTH];
        UNROLLED for (int a = 0; a < WIDTH; a++) column[a] = gain * shared.transform[a][j];
        each_tile([&](real (&z)[TILE], int at, int left) {
            const Index top = set * n + first + at;
            multiply(column, z);
            if (basis) {
                UNROLLED for (int i = 0; i < TILE; i++)
                    if (wanted && i < left && j < p) basis[(top + i) * p + j] = z[i];
                return;
            }
            post(z);
            for (int i = j; wanted && i < TILE && i < left; i += WIDTH) {
                real total = 0;
                for (int a = 0; a < p; a++) total += shared.tile[i][a] * shared.tile[i][a];
                leverage[top + i] = total;
            }
        });
    }
};

// With one slot, one team does everything for its data set, and the cache serves all reads but the
// first. A long data set has several `slots`, and takes three launches. The first two each stop at
// the first pass whose moments are not given, and write their share to `partial`; the host adds
// those up and gives them to the next. Results that are not wanted are null.
extern "C" __global__ void __launch_bounds__(THREADS)
cholesky_qr(const real* x, Index sets, Index n, Index p, Index slots, Limits limits, Index orient,
            const double* first_moments, const double* second_moments, double* partial,
            bool* needs_fallback, real* basis, real* leverage,
            real* shift, real* mean, real* length, real* transform, real* loadings, real* rotation) {
    __shared__ Workspace workspaces[THREADS / WIDTH];
    Team team(workspaces, x, sets, n, p, slots);
    const Index set = team.set, size = (p + 1) * p;

    ROLLED for (int pass = 0; pass < 2; pass++) {
        if (pass && !__any_sync(WARP, team.second_pass)) break;
        if (const double* given = pass ? second_moments : first_moments) {
            team.load_moments(given + set * size);
        } else {
            team.moments(pass);
            if (partial) return team.store_moments(partial + (set * slots + team.slot) * size);
        }
        team.factor(pass, limits);
        if (loadings) team.update_loadings(pass, loadings + set * p * p);
        __syncwarp();
    }
    if (partial) return;

    if (transform) {
        team.store_transform(transform);
        const Index at = set * p + team.j;
        if (team.wanted && team.j < p) shift[at] = team.shift, mean[at] = team.mean, length[at] = team.length;
    }
    if (orient) {
        real head = 0, half_square = 0;
        team.select_pivots(limits, head, half_square);
        if (rotation) team.reset_transform();
        team.rotate(head, half_square);
        if (rotation) team.store_transform(rotation);
    }
    if (team.wanted && team.slot == 0 && team.j == 0) needs_fallback[set] = team.needs_fallback;
    if (basis || leverage) team.apply(limits.gain, basis, leverage);
}
