// The twin of `rotation_by_last_rows` in _core/orientation.py. It flags only the data sets that are
// singular or scaled, or have very many ties.

KERNEL rotation_by_last_rows(Stack x, Stack weights, RowMap to_basis, Stack counts, Stack lengths,
                             StackOf<Index> ranks, Index sets, Index n, Index size, Limits limits,
                             real* rotation, bool* tied) {
    __shared__ Square squares[TEAMS];
    const Team team(sets);
    const Index set = team.task, rank = ranks[set](0, 0);
    const int p = size, j = team.j;
    Square& square = squares[team.place];

    const Centring centring = to_basis.centring(set, 0, p, j);
    Variable variable(p, j, counts[set](0, 0), centring.shift, centring.mean, {}, set);
    variable.length = j < p ? lengths[set](0, j) : 0;
    square.load(to_basis.matrix[set], p, j);
    const bool plain = (team_max(centring.scale != 1) == 0) & (rank == p);
    const bool found = orient<false>(square, x[set], weights[set], n, variable, plain, limits);
    square.store(team.own(rotation, p * p, p), p, j);
    if (team.wanted && j == 0) tied[set] = !found && rank >= 0;
}
