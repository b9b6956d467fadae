// Cholesky elimination of a Gram matrix whose columns are held in registers.

// A team's shared memory for one factorisation.
struct alignas(16) Square {
    real lines[2][LINE];
    real transform[WIDTH][LINE];  // the inverse of R, with zeros beyond it
    real spare[PACK];             // puts the teams of a warp in different banks

    // Reduce [gram, I] to [R, inv(R)'] or, `AGAIN`, multiply the transform by inv(R). Column j of
    // the Gram matrix is finished with at step j, just as row j of the transform is first needed,
    // so one array of registers serves for both. Row s of R, from its diagonal on, is `line / root`
    // in the call `use(s, line, root)`. Only the upper triangle is read.
    template <bool AGAIN, class Use>
    DEVICE void eliminate(real (&column)[WIDTH], int p, int j, Use use) {
        team_sync();
        ROLLED for (int s = 0; s < p; s++) {
            real* line = lines[s % 2];  // two, so that one barrier a step is enough
            if (j >= s) line[j - s] = column[0];
            team_sync();
            if (j == s) UNROLLED for (int i = 0; i < WIDTH; i++)
                column[i] = !AGAIN ? i == 0 : s + i < p ? transform[j][s + i] : 0;
            const real pivot = line[0], root = sqrt(pivot);
            transform[j][s] = j <= s ? column[0] / root : 0;
            use(s, line, root);
            subtract_and_shift(column, column[0] / pivot, line, p - s);
        }
        for (int s = p; s < WIDTH; s++) transform[j][s] = 0;
        team_sync();
    }

    DEVICE void load(Matrix matrix, int p, int j) {
        team_sync();
        for (int a = 0; a < WIDTH; a++) transform[a][j] = a < p && j < p ? matrix(a, j) : 0;
        team_sync();
    }

    // `out` is this lane's column of the result, or null.
    DEVICE void store(real* out, int p, int j) const {
        for (int a = 0; out && a < p; a++) out[a * p] = transform[a][j];
    }

    // Give every lane two values from each, in `lines`.
    DEVICE void post(real first, real second, int j) {
        team_sync();
        lines[0][j] = first, lines[1][j] = second;
        team_sync();
    }

    // Add the product of a row and the transform to `sums`. The row's entries are `entry(a)`.
    template <class Entry>
    DEVICE void add_product(real (&sums)[WIDTH], int p, Entry entry) const {
        ROLLED for (int a = 0; a < p; a++) {
            const real factor = entry(a);
            each_of<WIDTH>(transform[a], p, [&](int c, real value) { sums[c] += factor * value; });
        }
    }

    // Add column j of the Gram matrix of the transform, with each lane's row times its `scale`.
    DEVICE void add_gram(real (&sums)[WIDTH], real scale, int p, int j) {
        post(scale, 0, j);
        add_product(sums, p, [&](int a) { return lines[0][a] * transform[a][j] * lines[0][a]; });
    }

    // The squared Frobenius norm of the transform, with each lane's row times its `scale`.
    DEVICE real amplification(real scale, int p, int j) const {
        real sum = 0;
        each_of<WIDTH>(transform[j], p, [&](int, real entry) { sum += (scale * entry) * (scale * entry); });
        return team_sum(j < p ? sum : 0);
    }
};

// Writes R to `out`, which is this lane's column of the result, or null.
struct RowsOfR {
    real* out;
    int p, j;

    DEVICE void operator()(int s, const real* line, real root) const {
        if (out) out[s * p] = j >= s ? line[j - s] / root : 0;
    }
};
