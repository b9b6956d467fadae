// The small algebra of the two passes of Cholesky QR, and their flags, as in _core/cholesky_qr.py.

struct Limits { real one_pass, drift, floor, rtol, rounding, tie, tie_cap, clear, computed, many; };

// What regularises the Gram matrices. Either term may be left out.
struct Diagonal { Stack ridge, reg_covar; };

// The squared Frobenius distance of a matrix from a multiple of I, given its columns.
DEVICE real squared_distance(const real (&column)[WIDTH], real multiple, int p, int j) {
    real sum = 0;
    UNROLLED for (int i = 0; i < WIDTH; i++) {
        const real gap = column[i] - (i == j ? multiple : 0);
        if (i < p && j < p) sum += gap * gap;
    }
    return team_sum(sum);
}

// What one lane knows of its variable.
struct Variable {
    int p, j;
    real count, shift, mean, ridge, reg_covar;  // `reg_covar` is on the scale of a sum of squares
    real length = 0;
    bool needs_second = false, needs_fallback = false;

    DEVICE Variable(int p, int j, real count, real shift, real mean, const Diagonal& diagonal, Index set)
        : p(p), j(j), count(count), shift(shift), mean(mean), ridge(diagonal.ridge[set].at_or(0, 0, 0)),
          reg_covar(j < p ? diagonal.reg_covar[set].at_or(0, j, 0) * (count > 1 ? count - 1 : 1) : 0) {}

    DEVICE real uncentred_length() const {
        return sqrt(length * length + count * ((shift + mean) * (shift + mean)));
    }

    // True only where the rank-revealing QR would keep every direction too.
    DEVICE bool has_full_rank(const Square& square, const Limits& limits) const {
        const real rounding = reg_covar > 0 ? limits.computed * length : limits.rounding * uncentred_length();
        return square.amplification((limits.rtol * length + rounding) * sqrt(1 + ridge), p, j) < 1;
    }

    // Factor the Gram matrix of the centred rows. `use` gets the rows of R, as in `eliminate`.
    template <class Use>
    DEVICE void first_pass(Square& square, real (&gram)[WIDTH], const Limits& limits, Use use) {
        real squares = 0;
        UNROLLED for (int i = 0; i < WIDTH; i++) if (i == j) squares = gram[i];
        const real about_shift = squares + count * mean * mean;
        const real diagonal = squares + (ridge * squares + reg_covar);
        UNROLLED for (int i = 0; i < WIDTH; i++) if (i == j) gram[i] = diagonal;
        if (reg_covar > 0) squares = diagonal / (1 + ridge);
        length = sqrt(squares);
        square.eliminate<false>(gram, p, j, use);

        real condition;
        if (p < limits.many) {
            condition = square.amplification(sqrt(about_shift), p, j) - (p - 2);
        } else {
            UNROLLED for (int i = 0; i < WIDTH; i++) gram[i] = 0;
            square.add_gram(gram, sqrt(about_shift), p, j);
            condition = 1 + sqrt(squared_distance(gram, 1 / (1 + ridge), p, j));
        }
        const bool in_range = squares * limits.drift > about_shift && squares > limits.floor && isfinite(diagonal);
        needs_fallback = (team_max(j < p && !in_range) > 0) | !has_full_rank(square, limits);
        needs_second = condition > limits.one_pass && !needs_fallback;
    }

    // Factor the Gram matrix of the first pass's basis. A team that has no need of it keeps its bits.
    template <class Use>
    DEVICE void second_pass(Square& square, real (&gram)[WIDTH], const Limits& limits, Use use) {
        const real added = sqrt(ridge * length * length + reg_covar / (1 + ridge));
        if (any_beside(added > 0)) square.add_gram(gram, added, p, j);
        if (!needs_second) UNROLLED for (int i = 0; i < WIDTH; i++) gram[i] = i == j;
        const bool nearly_orthonormal = squared_distance(gram, 1, p, j) < (real)0.25;
        square.eliminate<true>(gram, p, j, use);
        needs_fallback |= !has_full_rank(square, limits) | !nearly_orthonormal;
    }
};
