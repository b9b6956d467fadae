// The rotation of a basis to W, as in _core/orientation.py. Ties are skipped here: a large float32
// batch nearly always holds one by chance, and the portable search would take longer than the rest.

constexpr int MOST_TIES = 256;  // with more, the portable search is quicker

// Householder QR of the candidates for the pivots, of which lane j holds the jth in `z`. Returns the
// first that is a tie, or p. The lane's `row` is rotated, and ends up in its last p entries.
//
// Pivot s is a tie if column s of inv(R), with each row times its pivot's noise, is longer than 1.
// From step j on, lane j has no more use for its candidate, and keeps that row of inv(R) instead.
DEVICE int reflect(real (&z)[WIDTH], real (&row)[WIDTH], real noise, real cap, int p, int j,
                   real* reflection, real* of_r) {
    int tie = p;
    ROLLED for (int s = 0; s < p; s++) {
        team_sync();
        if (j == s) {
            of_r[0] = post_reflection(z, p - s, reflection);
            UNROLLED for (int i = 0; i < WIDTH; i++) z[i] = i == 0 ? noise : 0;
        }
        team_sync();
        const real pivot = of_r[0], ratio = j > s ? along(z, reflection, p - s) : z[0] / pivot;
        if (j > s) of_r[j - s] = z[0] - ratio;
        const bool clear = team_sum(j > s ? 0 : ratio * ratio) < 1;
        if (tie == p && !clear && !(pivot * pivot > cap)) tie = s;

        const real turned = along(row, reflection, p - s), entry = row[0] - turned;
        subtract_and_shift(row, turned, reflection, WIDTH);
        row[WIDTH - 1] = pivot < 0 ? -entry : entry;
        team_sync();
        subtract_and_shift(z, ratio, j > s ? reflection : of_r, p - s);
    }
    return tie;
}

// Replace the transform by the rotation or, with `TIMES_TRANSFORM`, by their product. The pivots
// are the last rows that have weight and are no ties. Returns whether they were wanted and found.
template <bool TIMES_TRANSFORM>
DEVICE bool orient(Square& square, Matrix x, Matrix weights, Index n, const Variable& variable,
                   bool wanted, const Limits& limits) {
    const int p = variable.p, j = variable.j;
    const real typical = square.amplification(variable.uncentred_length(), p, j) / variable.count;
    const real growth = square.amplification(variable.length, p, j) / p;
    const real cap = limits.tie_cap * limits.tie_cap / variable.count;
    Index at = n;
    const auto step_back = [&] {
        do at--; while (at >= 0 && weights.at_or(at, 0, 1) == 0);
    };
    for (int i = 0; j < p && i <= j; i++) step_back();

    real row[WIDTH];
    ROLLED for (int ties = 0;; ties++) {
        real z[WIDTH] = {}, squares = 0;
        square.post(variable.shift, variable.mean, j);
        square.add_product(z, p, [&](int a) {
            return j < p && at >= 0 ? x(at, a) - square.lines[0][a] - square.lines[1][a] : 0;
        });
        UNROLLED for (int c = 0; c < WIDTH; c++) {
            squares += z[c] * z[c];
            row[c] = TIMES_TRANSFORM ? square.transform[j][c] : c == j && j < p;
        }
        const real noise = limits.tie * sqrt(max(typical, growth * squares));
        const int tie = reflect(z, row, noise, cap, p, j, square.lines[0], square.lines[1]);
        const bool exhausted = team_max(at < 0) > 0;
        wanted = wanted && (tie == p || (!exhausted && ties < MOST_TIES));
        if (!any_beside(wanted && tie < p)) break;
        if (wanted && j >= tie && j < p) step_back();
    }
    team_sync();
    UNROLLED for (int i = 0; i < WIDTH; i++) if (i >= WIDTH - p) square.transform[j][i - (WIDTH - p)] = row[i];
    team_sync();
    return wanted;
}
