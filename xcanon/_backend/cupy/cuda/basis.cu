// All the steps of `basis` in _core/basis.py for short data sets, one team to each. The cache serves
// every read of the rows but the first, and no p x p matrix leaves the chip.

KERNEL basis(Stack x, Stack weights, Diagonal diagonal, Index sets, Index n, Index size, Limits limits,
             Index orients, Index lengths, real given_gain, real* out, bool* needs_fallback) {
    __shared__ Tile tiles[TEAMS];
    __shared__ Square squares[TEAMS];
    const Team team(sets);
    const Index set = team.task;
    const int p = size, j = team.j;
    const Column column(x[set], p, j, weights[set]);
    const auto no_loadings = [](int, const real*, real) {};
    Tile& tile = tiles[team.place];
    Square& square = squares[team.place];

    real gram[WIDTH] = {};
    RunningMean running;
    ROLLED for (Index top = 0; top < n; top += TILE) {
        real y[TILE + 1], w[TILE + 1];
        column.load_from(y, w, top, n, [&] { running.centre(y, w); });
        tile.add_products(gram, y, w, p, j);
    }
    const Centring centring{running.shift, 1, running.mean};
    Variable variable(p, j, running.count, running.shift, running.mean, diagonal, set);
    variable.first_pass(square, gram, limits, no_loadings);

    if (any_beside(variable.needs_second)) {
        UNROLLED for (int a = 0; a < WIDTH; a++) gram[a] = 0;
        ROLLED for (Index top = 0; top < n; top += TILE) {
            real z[TILE], w[TILE];
            column.load_from(z, w, top, n, [&] { centring.apply(z, w); });
            tile.multiply(z, p, j, [&](int a) { return square.transform[a][j]; });
            tile.add_products(gram, z, w, p, j);
        }
        variable.second_pass(square, gram, limits, no_loadings);
    }

    bool answered = !variable.needs_fallback;
    if (orients) answered = orient<true>(square, x[set], weights[set], n, variable, answered, limits);
    if (team.wanted && j == 0) needs_fallback[set] = !answered;

    const real gain = given_gain > 0 ? given_gain : sqrt(variable.count > 1 ? variable.count - 1 : 1);
    real matrix[WIDTH];
    UNROLLED for (int a = 0; a < WIDTH; a++) matrix[a] = gain * square.transform[a][j];
    tile.map_rows(column, centring, matrix, 0, n, team.wanted ? n : 0, p, p, j, lengths,
                  out + set * n * (lengths ? 1 : p));
}
