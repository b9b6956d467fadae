// From Gram matrices to R, its inverse and the flags: the twins of `first_pass` and `second_pass`
// in _core/cholesky_qr.py.

struct Location { Stack count, shift, mean; };

DEVICE Variable variable_of(const Location& location, const Diagonal& diagonal, Index set, int p, int j) {
    const real shift = j < p ? location.shift[set](0, j) : 0, mean = j < p ? location.mean[set](0, j) : 0;
    return Variable(p, j, location.count[set](0, 0), shift, mean, diagonal, set);
}

KERNEL first_pass(Stack grams, Location location, Diagonal diagonal, Index sets, Index size, Limits limits,
                  real* loadings, real* transform, real* length, bool* needs_second, bool* needs_fallback) {
    __shared__ Square squares[TEAMS];
    const Team team(sets);
    const int p = size, j = team.j;
    Square& square = squares[team.place];

    real gram[WIDTH];
    load_column(gram, grams[team.task], p, p, j);
    Variable variable = variable_of(location, diagonal, team.task, p, j);
    variable.first_pass(square, gram, limits, RowsOfR{team.own(loadings, p * p, p), p, j});
    square.store(team.own(transform, p * p, p), p, j);
    if (real* out = team.own(length, p, p)) *out = variable.length;
    if (team.wanted && j == 0) {
        needs_second[team.task] = variable.needs_second;
        needs_fallback[team.task] = variable.needs_fallback;
    }
}

// Improve the results of `first_pass` in place, where they need it. `grams` are of its basis.
KERNEL second_pass(Stack grams, Location location, Diagonal diagonal, Index sets, Index size, Limits limits,
                   real* loadings, real* transform, const real* length, const bool* needs_second,
                   bool* needs_fallback) {
    __shared__ Square squares[TEAMS];
    Team team(sets);
    team.wanted = team.wanted && needs_second[team.task];
    if (!any_beside(team.wanted)) return;
    const int p = size, j = team.j;
    Square& square = squares[team.place];

    real gram[WIDTH];
    load_column(gram, grams[team.task], p, p, j);
    square.load({transform + team.task * p * p, p, 1}, p, j);
    Variable variable = variable_of(location, diagonal, team.task, p, j);
    variable.length = j < p ? length[team.task * p + j] : 0;
    variable.needs_second = team.wanted;
    real* column = team.own(loadings, p * p, p);
    variable.second_pass(square, gram, limits, [&](int s, const real* line, real root) {
        if (!column || j < s) return;
        real sum = 0;
        for (int k = s; k <= j; k++) sum += line[k - s] * column[k * p];
        column[s * p] = sum / root;
    });
    square.store(team.own(transform, p * p, p), p, j);
    if (team.wanted && j == 0) needs_fallback[team.task] = variable.needs_fallback;
}
