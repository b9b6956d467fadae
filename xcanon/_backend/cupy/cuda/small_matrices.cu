// Factorisations of stacks of small matrices: the twins of _backend/elimination.py. A team of
// `lanes` threads of one warp serves each matrix, and works on it in place, a thread to a column.

struct Place {
    Index matrix;
    int lane;
    bool wanted;  // false for the spare teams of the last block, which only keep the barriers

    DEVICE Place(Index matrices, Index lanes) {
        matrix = (Index)blockIdx.x * (blockDim.x / (int)lanes) + threadIdx.x / (int)lanes;
        lane = threadIdx.x % (int)lanes;
        wanted = matrix < matrices;
    }
};

// Upper triangular R with R' R = gram, which is not finite from a failed pivot on. p <= lanes.
extern "C" __global__ void
cholesky(const real* gram, Index matrices, Index p, Index lanes, real* upper) {
    const Place place(matrices, lanes);
    const Index j = place.lane;
    const bool active = place.wanted && j < p;
    gram += place.matrix * p * p;
    upper += place.matrix * p * p;
    for (Index s = 0; s < p; s++) {
        real entry = 0;
        if (active && j >= s) {
            entry = gram[s * p + j];
            for (Index k = 0; k < s; k++) entry -= upper[k * p + s] * upper[k * p + j];
        }
        const real pivot = __shfl_sync(WARP, entry, (int)s, (int)lanes);
        if (active) upper[s * p + j] = j >= s ? entry / sqrt(pivot) : 0;
        __syncwarp();
    }
}

// Back substitution on the identity, with no pivoting for the units to steer. p <= lanes.
extern "C" __global__ void
invert_upper(const real* upper, Index matrices, Index p, Index lanes, real* inverse) {
    const Place place(matrices, lanes);
    const Index j = place.lane;
    if (!place.wanted || j >= p) return;
    upper += place.matrix * p * p;
    inverse += place.matrix * p * p;
    for (Index i = p - 1; i >= 0; i--) {
        real entry = i == j;
        for (Index k = i + 1; k <= j; k++) entry -= upper[i * p + k] * inverse[k * p + j];
        inverse[i * p + j] = entry / upper[i * p + i];
    }
}

// Householder QR of n x p matrices. R is left in the first rows, with zeros below it.
extern "C" __global__ void
householder(real* work, Index matrices, Index n, Index p, Index lanes) {
    const Place place(matrices, lanes);
    work += place.matrix * n * p;
    for (Index s = 0; s < min(n, p); s++) {
        // Columns of pure rounding shrink at every step, until their squares would underflow.
        real peak = 0, squares = 0, norm = 0;
        if (place.wanted) {
            for (Index i = s; i < n; i++) peak = max(peak, abs(work[i * p + s]));
            if (peak == 0) peak = 1;
        }
        __syncwarp();
        for (Index i = s + place.lane; place.wanted && i < n; i += lanes) work[i * p + s] /= peak;
        __syncwarp();
        if (place.wanted) {
            for (Index i = s; i < n; i++) squares += work[i * p + s] * work[i * p + s];
            norm = copysign(sqrt(squares), work[s * p + s]);
            const real head = work[s * p + s] + norm;
            for (Index j = s + 1 + place.lane; squares != 0 && j < p; j += lanes) {
                real along = head * work[s * p + j];
                for (Index i = s + 1; i < n; i++) along += work[i * p + s] * work[i * p + j];
                along /= norm * head;
                work[s * p + j] -= along * head;
                for (Index i = s + 1; i < n; i++) work[i * p + j] -= along * work[i * p + s];
            }
        }
        __syncwarp();
        for (Index i = s + place.lane; place.wanted && i < n; i += lanes)
            work[i * p + s] = i == s ? -norm * peak : 0;
    }
}
