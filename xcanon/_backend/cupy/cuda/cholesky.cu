// The Cholesky factor and the inverse of a triangle: the twins of those in _backend/elimination.py.

// Upper triangular R with R' R = gram, and its inverse. They are not finite from a failed pivot on.
KERNEL cholesky(Stack grams, Index count, Index size, real* upper, real* inverse) {
    __shared__ Square squares[TEAMS];
    const Team team(count);
    const int p = size, j = team.j;
    Square& square = squares[team.place];

    real gram[WIDTH];
    load_column(gram, grams[team.task], p, p, j);
    square.eliminate<false>(gram, p, j, RowsOfR{team.own(upper, p * p, p), p, j});
    square.store(team.own(inverse, p * p, p), p, j);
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
