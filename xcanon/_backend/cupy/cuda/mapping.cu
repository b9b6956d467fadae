// Rows under a map, or their squared lengths: the twin of `mapped_rows` in _core/location.py. With
// no shift, scale or mean it is the product of two stacks. Each team takes `height` rows.

KERNEL mapped_rows(Stack x, RowMap map, Index sets, Index n, Index p, Index k, Index parts,
                   Index height, Index lengths, real* out) {
    __shared__ Tile tiles[TEAMS];
    const Team team(sets * parts);
    const Index set = team.task / parts, first = team.task % parts * height;
    const int j = team.j;

    real matrix[WIDTH];
    load_column(matrix, map.matrix[set], p, k, j);
    tiles[team.place].map_rows(Column(x[set], p, j), map.centring(set, 0, p, j), matrix, first, height,
                               team.wanted ? n : 0, p, k, j, lengths, out + set * n * (lengths ? 1 : k),
                               j < k ? map.offset[set].at_or(0, j, 0) : 0);
}
