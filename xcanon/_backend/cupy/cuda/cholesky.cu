// The Cholesky factor and the inverse of a triangle: the twins of those in _backend/elimination.py.

struct alignas(16) Triangles {
    real lines[2][LINE];            // the pivot's row; two, so that one barrier a step is enough
    real square[WIDTH][WIDTH + 1];  // R, and below its diagonal the transpose of its inverse

    // Reduce [gram, I] to [R, inv(R)']. Column j of the Gram matrix is finished with at step j,
    // just as column j of I is first needed, so one array of registers serves for both.
    DEVICE void eliminate(real (&column)[WIDTH], int p, int j) {
        ROLLED for (int s = 0; s < p; s++) {
            real* line = lines[s % 2];
            if (j >= s) line[j - s] = column[0];
            team_sync();
            if (j == s) UNROLLED for (int i = 0; i < WIDTH; i++) column[i] = i == 0;
            const real pivot = line[0];
            square[s][j] = (j == s ? pivot : column[0]) / sqrt(pivot);
            subtract_and_shift(column, column[0] / pivot, line, p - s);
        }
        team_sync();
    }

    DEVICE real upper(int i, int j) const { return i <= j ? square[i][j] : 0; }
    DEVICE real inverse(int i, int j) const { return i < j ? square[j][i] : i == j ? 1 / square[j][j] : 0; }
};

// Upper triangular R with R' R = gram, and its inverse. They are not finite from a failed pivot on.
KERNEL cholesky(Stack grams, Index count, Index size, real* upper, real* inverse) {
    __shared__ Triangles all[TEAMS];
    const Team team(count);
    const int p = size, j = team.j;
    const Matrix gram = grams[team.task];
    Triangles& shared = all[team.place];

    real column[WIDTH];
    UNROLLED for (int i = 0; i < WIDTH; i++) column[i] = i <= j && j < p ? gram(i, j) : 0;
    shared.eliminate(column, p, j);
    for (int i = 0; team.wanted && j < p && i < p; i++) {
        upper[(team.task * p + i) * p + j] = shared.upper(i, j);
        inverse[(team.task * p + i) * p + j] = shared.inverse(i, j);
    }
}

// Back substitution on the identity, with no pivoting for the units to steer.
KERNEL invert_upper(Stack uppers, Index count, Index size, real* inverse) {
    __shared__ alignas(16) real all[TEAMS][WIDTH][LINE];
    const Team team(count);
    const int p = size, j = team.j;
    const Matrix upper = uppers[team.task];
    auto& lines = all[team.place];  // each column of the triangle, from its diagonal upwards

    for (int i = 0; j < p && i <= j; i++) lines[j][j - i] = upper(i, j);
    team_sync();
    real column[WIDTH];  // from the last row upwards
    UNROLLED for (int i = 0; i < WIDTH; i++) column[i] = p - 1 - i == j;
    ROLLED for (int s = p - 1; s >= 0; s--) {
        const real entry = column[0] / lines[s][0];
        if (team.wanted && j < p) inverse[(team.task * p + s) * p + j] = entry;
        subtract_and_shift(column, entry, lines[s], s + 1);
    }
}
