// The moments of each group of each part of the rows: the twins of `part_moments` and
// `mapped_moments` in _core/moments.py. A team takes one group of one part or, if `pooled`, all.

constexpr int RUN = 128;  // tiles that are summed in registers, before the sum is put by
constexpr int LANES = WIDTH < 32 ? WIDTH : 32;

struct Table {
    Stack x, beside, weights;
    StackOf<Index> codes;
};

struct Sizes { Index sets, n, p, q, groups, parts, height, pooled; };

// The rows of one group, in order. The lanes look at as many codes at once, and vote.
struct Members {
    MatrixOf<Index> codes;
    Index group, scanned, stop;
    unsigned found = 0;  // a bit for each of the last LANES rows scanned

    DEVICE bool any_left() const { return found || scanned < stop; }

    DEVICE Index next() {
        const int first_lane = threadIdx.x % 32 / LANES * LANES;
        const unsigned team = WARP >> (32 - LANES) << first_lane;
        for (; !found && scanned < stop; scanned += LANES) {
            const Index row = scanned + threadIdx.x % LANES;
            found = (__ballot_sync(team, row < stop && codes(row, 0) == group) & team) >> first_lane;
        }
        if (!found) return -1;
        const int bit = __ffs(found) - 1;
        found &= found - 1;
        return scanned - LANES + bit;
    }

    template <int SIZE, class Prepare>
    DEVICE void load(const Column& column, real (&x)[SIZE], real (&w)[SIZE], Prepare prepare) {
        if (!codes.data) {
            column.load_from(x, w, scanned, stop, prepare);
            scanned += TILE;
            return;
        }
        Index rows[TILE];
        UNROLLED for (int i = 0; i < TILE; i++) rows[i] = next();
        column.load(x, w, [&](int i) { return rows[i]; });
        prepare();
    }
};

// Column j of a Gram matrix, which is summed in runs.
struct Gram {
    real* out;
    int p, tiles = 0;
    bool stored = false;
    real column[WIDTH] = {};

    // Add a column that lies in memory. Its loads go out together, and so share their wait.
    DEVICE void add_stored(const real* other) {
        UNROLLED for (int first = 0; first < WIDTH; first += LANES) {
            real found[LANES];
            load_run<LANES>(found, other + first * p, p, p - first);
            UNROLLED for (int a = 0; a < LANES; a++) column[first + a] += found[a];
        }
    }

    DEVICE void put_by() {
        if (out && stored) add_stored(out);
        UNROLLED for (int a = 0; a < WIDTH; a++) {
            if (out && a < p) out[a * p] = column[a];
            column[a] = 0;
        }
        stored = true;
    }

    template <int SIZE>
    DEVICE void add(Tile& tile, const real (&x)[SIZE], const real (&w)[SIZE], int j) {
        tile.add_products(column, x, w, p, j);
        if (++tiles % RUN == 0) put_by();
    }
};

// Which rows a team takes. `at` numbers the parts of all data sets.
struct Share {
    Index at, set, first_group, groups;

    DEVICE Share(Index task, const Sizes& sizes) : groups(sizes.pooled ? sizes.groups : 1) {
        at = sizes.pooled ? task : task / sizes.groups;
        first_group = sizes.pooled ? 0 : task % sizes.groups;
        set = at / sizes.parts;
    }

    DEVICE Column column(const Table& table, const Sizes& sizes, int j) const {
        return j < sizes.p ? Column(table.x[set], sizes.p, j, table.weights[set])
                           : Column(table.beside[set], sizes.q, j - sizes.p, table.weights[set]);
    }

    DEVICE Members members(const Table& table, const Sizes& sizes, Index group) const {
        const Index first = (at - set * sizes.parts) * sizes.height;
        return {table.codes[set], group, first, min(first + sizes.height, sizes.n)};
    }
};

DEVICE Index tasks(const Sizes& sizes) { return sizes.sets * sizes.parts * (sizes.pooled ? 1 : sizes.groups); }

DEVICE void store(const RunningMean& found, Index at, int p, int j, real* count, real* shift, real* mean) {
    if (j == 0) count[at] = found.count;
    if (j < p) shift[at * p + j] = found.shift, mean[at * p + j] = found.mean;
}

KERNEL part_moments(Table table, Sizes sizes, real* count, real* shift, real* mean, real* grams) {
    __shared__ Tile tiles[TEAMS];
    const Team team(tasks(sizes));
    const Share share(team.task, sizes);
    const int p = sizes.p + sizes.q, j = team.j;
    const Column column = share.column(table, sizes, j);

    Gram gram{team.own(grams, p * p, p), p};
    ROLLED for (Index group = share.first_group; group < share.first_group + share.groups; group++) {
        RunningMean running;
        ROLLED for (Members members = share.members(table, sizes, group); any_beside(members.any_left());) {
            real x[TILE + 1], w[TILE + 1];
            members.load(column, x, w, [&] { running.centre(x, w); });
            gram.add(tiles[team.place], x, w, j);
        }
        if (team.wanted) store(running, share.at * sizes.groups + group, p, j, count, shift, mean);
    }
    gram.put_by();
}

// Merge each `height` parts of a group into one. Their means are taken as rows, with their counts
// for weights. `count` has the layout (sets, n, groups), and the others have more axes after those.
KERNEL merged_moments(const real* counts, const real* shifts, const real* means, const real* part_grams,
                      Sizes sizes, real* count, real* shift, real* mean, real* grams) {
    __shared__ Tile tiles[TEAMS];
    const Team team(tasks(sizes));
    const Share share(team.task, sizes);
    const int p = sizes.p, j = team.j;
    const Index first = (share.at - share.set * sizes.parts) * sizes.height;
    const Index start = share.set * sizes.n * sizes.groups + share.first_group, step = sizes.groups;
    const Column column({shifts + start * p, step * p, 1}, p, j, {counts + start, step, 0});
    const Column rests({means + start * p, step * p, 1}, p, j);

    Gram gram{team.own(grams, p * p, p), p};
    RunningMean running;
    ROLLED for (Index top = first; top < first + sizes.height; top += TILE) {
        const Index stop = min(first + sizes.height, sizes.n);
        real x[TILE + 1], rest[TILE + 1], w[TILE + 1];
        rests.load_from(rest, w, top, stop, [] {});
        column.load_from(x, w, top, stop, [] {});
        running.centre(x, w, [&](int i, real entry) { return entry + rest[i]; });
        gram.add(tiles[team.place], x, w, j);
        ROLLED for (Index part = top; j < p && part < min(top + TILE, stop); part++)
            gram.add_stored(part_grams + (start + part * step) * p * p + j);
    }
    if (team.wanted) store(running, team.task, p, j, count, shift, mean);
    gram.put_by();
}

// The sums and the Gram matrix of the mapped rows, which have m columns. Either result may be null.
// So may `wanted`; the results of a data set that it does not flag may be left unwritten.
KERNEL mapped_moments(Table table, Sizes sizes, RowMap map, Index m, const bool* wanted, real* sums,
                      real* grams) {
    __shared__ Tile tiles[TEAMS];
    const Team team(tasks(sizes));
    const Share share(team.task, sizes);
    if (wanted && !any_beside(wanted[share.set])) return;
    const int p = sizes.p + sizes.q, j = team.j;
    const Column column = share.column(table, sizes, j);
    const Matrix matrix = map.matrix[share.set];
    Tile& tile = tiles[team.place];
    __shared__ real entries[WIDTH][THREADS];  // each lane's column of the matrix
    for (int a = 0; matrix.data && a < WIDTH; a++) entries[a][threadIdx.x] = a < p && j < m ? matrix(a, j) : 0;

    Gram gram{team.own(grams, m * m, m), (int)m};
    ROLLED for (Index group = share.first_group; group < share.first_group + share.groups; group++) {
        const Centring centring = map.centring(share.set, group, p, j);
        double total = 0;
        ROLLED for (Members members = share.members(table, sizes, group); any_beside(members.any_left());) {
            real x[TILE], w[TILE], sum = 0;
            members.load(column, x, w, [&] { centring.apply(x, w); });
            if (matrix.data) tile.multiply(x, p, j, [&](int a) { return entries[a][threadIdx.x]; });
            UNROLLED for (int i = 0; i < TILE; i++) sum += w[i] * x[i];
            total += sum;
            if (grams) gram.add(tile, x, w, j);
        }
        if (sums && team.wanted && j < m) sums[(share.at * sizes.groups + group) * m + j] = total;
    }
    gram.put_by();
}
