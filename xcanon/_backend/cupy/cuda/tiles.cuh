// Passes over rows. A team takes them a tile at a time, and lane j reads column j of the tile.

constexpr int TILE = 8;

// This lane's column of a data set, and the weights of the rows.
struct Column {
    const real* values;  // null for a lane beyond the last column
    Index step;
    Matrix weights;

    DEVICE Column(Matrix x, int p, int j, Matrix weights = {})
        : values(j < p ? x.data + j * x.column_step : nullptr), step(x.row_step), weights(weights) {}

    // Entry i comes from `row(i)`. A row under 0, or one of no weight, gives 0 whatever it holds.
    template <int SIZE, class Row>
    DEVICE void load(real (&x)[SIZE], real (&w)[SIZE], Row row) const {
        UNROLLED for (int i = 0; i < TILE; i++) {
            const Index at = row(i);
            x[i] = at >= 0 && values ? values[at * step] : 0;
            w[i] = at >= 0 ? weights.at_or(at, 0, 1) : 0;
        }
        UNROLLED for (int i = 0; i < TILE; i++) if (w[i] == 0) x[i] = 0;
    }

    // Load the tile from row `top` on, and then call `prepare`. That is compiled twice: most tiles
    // are whole and have no weights, and for them most of its instructions fall away.
    template <int SIZE, class Prepare>
    DEVICE void load_from(real (&x)[SIZE], real (&w)[SIZE], Index top, Index stop, Prepare prepare) const {
        const int rows = max(min(stop - top, (Index)TILE), (Index)0);
        if (rows == TILE && !weights.data) {
            load_run<TILE>(x, values + top * step, step, values ? TILE : 0);
            UNROLLED for (int i = 0; i < TILE; i++) w[i] = 1;
            return prepare();
        }
        load_run<TILE>(x, values + top * step, step, values ? rows : 0);
        if (weights.data) load_run<TILE>(w, weights.data + top * weights.row_step, weights.row_step, rows);
        else UNROLLED for (int i = 0; i < TILE; i++) w[i] = i < rows;
        UNROLLED for (int i = 0; i < TILE; i++) if (w[i] == 0) x[i] = 0;
        prepare();
    }
};

// This lane's part of a `RowMap`, up to its matrix.
struct Centring {
    real shift = 0, scale = 1, mean = 0;

    // A row of no weight stays 0.
    DEVICE void apply(real (&x)[TILE], const real (&w)[TILE]) const {
        UNROLLED for (int i = 0; i < TILE; i++) x[i] = w[i] == 0 ? 0 : (x[i] - shift) * scale - mean;
    }
};

struct RowMap {
    Stack shift, scale, mean, matrix, offset;

    DEVICE Centring centring(Index set, Index group, int p, int j) const {
        if (j >= p) return {};
        return {shift[set].at_or(group, j, 0), scale[set].at_or(group, j, 1), mean[set].at_or(group, j, 0)};
    }
};

// The running mean of one column, as a point near it and what is left. Each tile is centred on the
// mean of all rows so far, so one pass loses no digits to an offset, a trend or uneven weights.
struct RunningMean {
    double count = 0;
    real shift = 0, mean = 0;

    // Take in a tile, whose entries are `x + rest`, and centre it. One more row then stands for the
    // earlier ones, and moves their sums of products to the new mean (Chan, Golub and LeVeque).
    template <class Rest>
    DEVICE void centre(real (&x)[TILE + 1], real (&w)[TILE + 1], Rest rest) {
        real weight = 0, least = 0;
        UNROLLED for (int i = 0; i < TILE; i++) weight += w[i], least = min(least, w[i]);
        if (least < 0) weight = sqrt(least);  // NaN, by which the caller finds a negative weight
        x[TILE] = 0, w[TILE] = count;
        if (weight == 0) return;
        count += weight;
        const real per_count = 1 / (real)count, kept = w[TILE] * per_count;

        // Measured from its heaviest row, a constant column has exactly its own value for a mean.
        real origin = shift, heaviest = w[TILE];
        if (weight > heaviest)
            UNROLLED for (int i = 0; i < TILE; i++) if (w[i] > heaviest) heaviest = w[i], origin = x[i];
        real step = kept * ((shift - origin) + mean);
        UNROLLED for (int i = 0; i < TILE; i++) step += w[i] * per_count * (x[i] - origin);
        origin += step;

        x[TILE] = kept == 0 ? 0 : (shift - origin) + mean;
        shift = origin, mean = kept * x[TILE];
        UNROLLED for (int i = 0; i < TILE; i++) {
            x[i] = rest(i, x[i] - origin);
            mean += w[i] * per_count * x[i];
        }
        UNROLLED for (int i = 0; i <= TILE; i++) x[i] -= mean;
    }

    DEVICE void centre(real (&x)[TILE + 1], real (&w)[TILE + 1]) {
        centre(x, w, [](int, real entry) { return entry; });
    }
};

// A tile in shared memory. Its odd number of rows puts the teams of a warp in different banks.
struct alignas(16) Tile {
    real rows[TILE + 1][WIDTH];

    template <int SIZE>
    DEVICE void post(const real (&x)[SIZE], int j) {
        team_sync();
        UNROLLED for (int i = 0; i < SIZE; i++) rows[i][j] = x[i];
        team_sync();
    }

    // Replace x by column j of the tile times a matrix, of which `entry(a)` gives that column.
    template <class Entry>
    DEVICE void multiply(real (&x)[TILE], int p, int j, Entry entry) {
        post(x, j);
        UNROLLED for (int i = 0; i < TILE; i++) x[i] = 0;
        UNROLLED for (int a = 0; a < WIDTH; a += PACK) {
            if (a >= p) break;
            real factors[PACK];
            UNROLLED for (int c = 0; c < PACK; c++) factors[c] = entry(a + c);
            UNROLLED for (int i = 0; i < TILE; i++) {
                const Pack pack = *(const Pack*)&rows[i][a];
                UNROLLED for (int c = 0; c < PACK; c++) x[i] += pack.at[c] * factors[c];
            }
        }
    }

    // Add the tile's weighted products to column j of a Gram matrix. They are summed apart first,
    // since equal rows all round the same way, and so no sum may have many terms.
    template <int SIZE>
    DEVICE void add_products(real (&gram)[WIDTH], const real (&x)[SIZE], const real (&w)[SIZE], int p, int j) {
        post(x, j);
        UNROLLED for (int a = 0; a < WIDTH; a += PACK) {
            if (a >= p) break;
            real sums[PACK] = {};
            UNROLLED for (int i = 0; i < SIZE; i++) {
                const Pack pack = *(const Pack*)&rows[i][a];
                UNROLLED for (int c = 0; c < PACK; c++) sums[c] += pack.at[c] * (w[i] * x[i]);
            }
            UNROLLED for (int c = 0; c < PACK; c++) gram[a + c] += sums[c];
        }
    }

    // Map `height` rows from `first` on by a matrix of p x k, whose column j this lane holds. Write
    // those before `stop` to `out`, or only their squared `lengths`. A row of no weight gives 0.
    DEVICE void map_rows(const Column& column, Centring centring, const real (&matrix)[WIDTH], Index first,
                         int height, Index stop, int p, int k, int j, bool lengths, real* out, real offset = 0) {
        ROLLED for (Index top = first; top < first + height; top += TILE) {
            real x[TILE], w[TILE];
            column.load_from(x, w, top, stop, [&] { centring.apply(x, w); });
            multiply(x, p, j, [&](int a) { return matrix[a]; });
            if (!lengths) {
                const int count = j < k ? max(min(stop - top, (Index)TILE), (Index)0) : 0;
                real* at = out + top * k + j;
                UNROLLED for (int i = 0; i < TILE; i++, at += k) if (i < count) *at = x[i] + offset;
                continue;
            }
            UNROLLED for (int i = 0; i < TILE; i++) x[i] = j < k ? x[i] + offset : 0;
            post(x, j);
            for (int i = j; i < TILE && top + i < stop; i += WIDTH) {
                real sum = 0;
                each_of<WIDTH>(rows[i], k, [&](int, real entry) { sum += entry * entry; });
                out[top + i] = sum;
            }
        }
    }
};
