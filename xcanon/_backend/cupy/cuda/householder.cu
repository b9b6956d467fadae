// R of the QR factorisation, by Householder reflections: the twin of `qr_r` in elimination.py.

constexpr int HEIGHT = 32;  // one entry of R, and a tile of rows

// Matrices of at most WIDTH rows, and any number of columns. The first columns give the reflections.
KERNEL short_qr(Stack matrices, Index count, Index rows, Index p, real* upper) {
    __shared__ alignas(16) real all[TEAMS][WIDTH][LINE];
    const Team team(count);
    const int n = rows, steps = min(rows, p);
    const Matrix matrix = matrices[team.task];
    auto& lines = all[team.place];

    ROLLED for (Index first = 0; first < p; first += WIDTH) {
        const Index j = first + team.j;
        real column[WIDTH];
        UNROLLED for (int i = 0; i < WIDTH; i++) column[i] = i < n && j < p ? matrix(i, j) : 0;
        ROLLED for (int s = 0; s < steps; s++) {
            const real diagonal = j == s ? post_reflection(column, n - s, lines[s]) : 0;
            if (first == 0) team_sync();
            const real ratio = along(column, lines[s], n - s);
            if (team.wanted && j < p)
                upper[(team.task * steps + s) * p + j] = j > s ? column[0] - ratio : diagonal;
            subtract_and_shift(column, ratio, lines[s], n - s);
        }
    }
}

// Matrices of at most WIDTH columns. Each panel of `height` rows gets a p x p triangle, into which
// its rows are folded a tile at a time.
KERNEL tall_qr(Stack matrices, Index count, Index n, Index columns, Index panels, Index height,
               real* upper) {
    __shared__ struct alignas(16) { real lines[2][HEIGHT + PACK], r[WIDTH][WIDTH + 1]; } all[TEAMS];
    const Team team(count * panels);
    const int p = columns, j = team.j;
    const Matrix matrix = matrices[team.task / panels];
    const Index first = team.task % panels * height, stop = min(first + height, n);
    auto& shared = all[team.place];

    for (int s = 0; s < p; s++) shared.r[s][j] = 0;
    int turn = 0;
    ROLLED for (Index top = first; top < first + height; top += HEIGHT - 1) {
        real column[HEIGHT];
        UNROLLED for (int i = 1; i < HEIGHT; i++)
            column[i] = top + i <= stop && j < p ? matrix(top + i - 1, j) : 0;
        ROLLED for (int s = 0; s < p; s++) {
            real* line = shared.lines[turn ^= 1];
            column[0] = shared.r[s][j];
            if (j == s) shared.r[s][j] = post_reflection(column, HEIGHT, line);
            team_sync();
            if (j <= s) continue;
            const real ratio = along(column, line, HEIGHT);
            shared.r[s][j] = column[0] - ratio;
            each_of<HEIGHT>(line, HEIGHT, [&](int i, real entry) { column[i] -= ratio * entry; });
        }
    }
    for (int s = 0; team.wanted && j < p && s < p; s++) upper[(team.task * p + s) * p + j] = shared.r[s][j];
}
