// Eigenvalues by two-sided Jacobi rotations, and singular values by one-sided ones.
//
// A step turns every pair of neighbouring columns at once, and swaps the two. Steps start at
// column 0 and column 1 by turns, so that in a sweep of p steps each column meets every other.
// That order needs no variable index, so lane j can keep row j of the vectors in registers.

constexpr int MOST_SWEEPS = 64;  // about ten are usual

// Written with tan(angle / 2), a small rotation does not lengthen what it turns (Rutishauser).
struct alignas(2 * sizeof(real)) Turn {
    real sine, half_tangent;

    DEVICE void turn_and_swap(real& left, real& right) const {
        const real x = left, y = right;
        left = y + sine * (x - half_tangent * y);
        right = x - sine * (y + half_tangent * x);
    }
};

struct Workspace {
    Turn turns[WIDTH / 2];
    real a[WIDTH][WIDTH + 1];
    real diagonal[WIDTH];
    int places[WIDTH];  // of the columns, once sorted
};

template <int FIRST>
DEVICE void turn_row(real (&row)[WIDTH], const Turn* turns, int pairs) {
    UNROLLED for (int k = 0; k < WIDTH / 2 - FIRST; k++) {
        if (k >= pairs) break;
        turns[k].turn_and_swap(row[2 * k + FIRST], row[2 * k + FIRST + 1]);
    }
}

// Find the turn of pair k, which starts at column `left`, and say whether it is more than rounding.
// Lanes 2k and 2k + 1 share the sums over the rows. All lanes must call this.
template <bool SYMMETRIC>
DEVICE bool find_turn(Workspace& shared, int n, int j, int left, bool paired) {
    real first = 0, second = 0, between = 0;
    if constexpr (SYMMETRIC) {
        if (paired) first = shared.a[left][left], second = shared.a[left + 1][left + 1];
        if (paired) between = shared.a[left + 1][left];
    } else {
        for (int i = j % 2; paired && i < n; i += 2) {
            const real x = shared.a[i][left], y = shared.a[i][left + 1];
            first += x * x, second += y * y, between += x * y;
        }
        first = lane_sum<2>(first), second = lane_sum<2>(second), between = lane_sum<2>(between);
    }
    if (!paired || j % 2) return false;

    // The largest entry is about 1, so whatever is under EPS² is far below the rounding.
    const real size = sqrt(abs(first)) * sqrt(abs(second)), negligible = EPS * EPS;
    const bool turns = SYMMETRIC
        ? abs(between) > max(EPS * size, negligible)
        : abs(between) > sqrt((real)n) * EPS * size && min(first, second) > negligible * negligible;
    const real gap = second - first;
    const real tangent = turns ? 2 * between / (gap + copysign(hypot(gap, 2 * between), gap)) : 0;
    const real secant = sqrt(1 + tangent * tangent);
    shared.turns[j / 2] = {tangent / secant, tangent / (1 + secant)};
    if constexpr (SYMMETRIC) {
        shared.diagonal[left] = second + tangent * between;
        shared.diagonal[left + 1] = first - tangent * between;
    }
    return turns;
}

// Write the min(n, p) values in order and, unless `vectors` is null, their vectors as columns.
template <bool SYMMETRIC>
DEVICE void jacobi(Stack matrices, Index count, int n, int p, real* values, real* vectors) {
    __shared__ Workspace all[TEAMS];
    const Team team(count);
    const int j = team.j, kept = min(n, p);
    const Matrix matrix = matrices[team.task];
    Workspace& shared = all[team.place];
    auto& a = shared.a;

    real peak = 0;
    for (int i = 0; j < p && i < n; i++) {
        a[i][j] = SYMMETRIC && i < j ? matrix(j, i) : matrix(i, j);
        peak = max(peak, abs(a[i][j]));
    }
    int exponent;
    frexp(team_max(peak), &exponent);
    for (int i = 0; j < p && i < n; i++) a[i][j] = ldexp(a[i][j], -exponent);
    real row[WIDTH];
    UNROLLED for (int c = 0; c < WIDTH; c++) row[c] = c == j;
    team_sync();

    bool unfinished = true;
    ROLLED for (int sweep = 0; sweep < MOST_SWEEPS && any_beside(unfinished); sweep++) {
        bool turned = false;
        ROLLED for (int step = 0; step < p; step++) {
            const int start = step % 2, pairs = unfinished ? (p - start) / 2 : 0;
            turned |= find_turn<SYMMETRIC>(shared, n, j, j - j % 2 + start, j / 2 < pairs);
            team_sync();
            for (int k = 0, c = start; j < n && k < pairs; k++, c += 2)
                shared.turns[k].turn_and_swap(a[j][c], a[j][c + 1]);
            if (vectors && start) turn_row<1>(row, shared.turns, pairs);
            if (vectors && !start) turn_row<0>(row, shared.turns, pairs);
            team_sync();
            if constexpr (SYMMETRIC) {
                for (int k = 0, i = start; j < p && k < pairs; k++, i += 2)
                    shared.turns[k].turn_and_swap(a[i][j], a[i + 1][j]);
                if (j >= start && j < start + 2 * pairs) {
                    a[j][j] = shared.diagonal[j];
                    a[((j - start) ^ 1) + start][j] = 0;
                }
                team_sync();
            }
        }
        unfinished = team_max(turned) > 0;
    }

    real value = SYMMETRIC && j < p ? a[j][j] : 0;
    for (int i = 0; !SYMMETRIC && j < p && i < n; i++) value += a[i][j] * a[i][j];
    if (!SYMMETRIC) value = sqrt(value);
    const real key = value != value ? 0 : SYMMETRIC ? value : -value;
    shared.diagonal[j] = key;
    team_sync();
    int place = 0;
    for (int c = 0; c < p; c++) place += shared.diagonal[c] < key || (shared.diagonal[c] == key && c < j);
    if (team.wanted && j < p && place < kept) values[team.task * kept + place] = ldexp(value, exponent);
    if (!vectors) return;

    shared.places[j] = place;
    team_sync();
    UNROLLED for (int c = 0; c < WIDTH; c++) if (c < p) a[j][shared.places[c]] = row[c];
    team_sync();
    for (int i = 0; team.wanted && j < kept && i < p; i++) vectors[(team.task * p + i) * kept + j] = a[i][j];
}

// Eigenvalues, ascending, from the lower triangle.
KERNEL eigh(Stack matrices, Index count, Index n, Index p, real* values, real* vectors) {
    jacobi<true>(matrices, count, n, p, values, vectors);
}

// Singular values, descending, and right singular vectors. Neither side exceeds WIDTH.
KERNEL svd(Stack matrices, Index count, Index n, Index p, real* values, real* vectors) {
    jacobi<false>(matrices, count, n, p, values, vectors);
}
