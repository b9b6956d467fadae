// Householder reflections of columns that are held in registers.

constexpr real SAFE = sizeof(real) == 4 ? 0x1p120 : 0x1p1000;  // it and its reciprocal are normal

// Write to `line` the reflection I - tau v v' that clears all but the first of a column's `length`
// entries, and return what that one becomes. v starts with 1, so tau takes that place.
template <int SIZE>
DEVICE real post_reflection(const real (&column)[SIZE], int length, real* line) {
    // Columns of pure rounding shrink at every step, until their squares would underflow.
    real peak = 1 / SAFE, below = 0;
    UNROLLED for (int i = 0; i < SIZE; i++) if (i < length) peak = max(peak, abs(column[i]));
    peak = min(peak, SAFE);
    const real scale = 1 / peak, top = column[0] * scale;
    UNROLLED for (int i = 1; i < SIZE; i++) if (i < length) below += (column[i] * scale) * (column[i] * scale);
    const real norm = copysign(sqrt(top * top + below), top), head = top + norm;
    const real per_head = below == 0 ? 0 : 1 / head;
    line[0] = below == 0 ? 0 : head / norm;
    UNROLLED for (int i = 1; i < SIZE; i++) line[i] = i < length ? column[i] * scale * per_head : 0;
    return below == 0 ? column[0] : -norm * peak;
}

// The multiple of v that a reflection takes from a column.
template <int SIZE>
DEVICE real along(const real (&column)[SIZE], const real* line, int length) {
    real sums[2] = {column[0], 0};
    each_of<SIZE>(line, length, [&](int i, real entry) {
        if (i) sums[i % 2] += entry * column[i];
    });
    return line[0] * (sums[0] + sums[1]);
}
