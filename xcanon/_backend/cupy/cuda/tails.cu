// The twin of _core/special/incomplete_beta.py, which explains the formulas. It works in double.

enum Law { BETA, F, CHI2, CHI2_BELOW, NORMAL };  // in the order of LAWS in tails.py

constexpr double ENDLESS = 1e30, TWO_PI = 6.283185307179586;
constexpr int MOST_TERMS = 1 << 17;
constexpr double TOLERANCE = sizeof(real) == 4 ? 1e-8 : 1e-14;

struct Point {
    double a, b, gap, of_a, of_b;
};

DEVICE double deviance(double count, double gap, double ratio) {
    const double w = gap / (2 * count + gap);
    if (!(fabs(w) < 1.0 / 3)) return gap - count * log(ratio);
    double series = 0;
    UNROLLED for (int k = 13; k >= 0; k--) series = series * (w * w) + 2.0 / (2 * k + 3);
    return w * (gap - count * w * w * series);
}

DEVICE double stirling_error(double z) {
    if (z < 12) return lgamma(z) - (z - 0.5) * log(z) + z - 0.5 * log(TWO_PI);
    const double r = 1 / (z * z);
    return (1.0 / 12 - r * (1.0 / 360 - r * (1.0 / 1260 - r * (1.0 / 1680 - r / 1188)))) / z;
}

DEVICE double fraction(double a, double b, double x, double distance) {
    double value = a / (a + 1) * (distance + 1), upper = value, lower = 0;
    for (int m = 1; m < MOST_TERMS; m++) {
        const double per_last = 1 / (a + (2 * m - 1)), left = m * (b - m) * x * per_last;
        const double top = (a + (m - 1)) * per_last * ((a + b + (m - 1)) * x) * left;
        const double bottom = m + left + (a + m) / (a + (2 * m + 1)) * (distance + 1 + m * (2 - x));
        lower = 1 / (bottom + top * lower);
        upper = bottom + top / upper;
        value *= upper * lower;
        if (!(fabs(upper * lower - 1) > TOLERANCE)) return value;
    }
    return nan("");
}

DEVICE double log_tail(Point at, bool upper, bool endless) {
    const double a = at.a, b = at.b, total = a + b;
    if (!(a > 0 && b > 0)) return nan("");
    if (at.of_a <= 0 || at.of_b <= 0) return (at.of_a <= 0) == upper ? 0.0 : log(0.0);
    double exponent = deviance(a, at.gap, at.of_a) + stirling_error(a);
    if (!endless)
        exponent += deviance(b, -at.gap, at.of_b) + stirling_error(b) - stirling_error(total);
    const bool below = at.gap < 0.75 * (b - a) / (total + 2);
    const double x = (below ? a * at.of_a : b * at.of_b) / total;
    const double divisor = fraction(below ? a : b, below ? b : a, x, below ? -at.gap : at.gap);
    const double outer = log(sqrt(a * (b / total) / TWO_PI) / divisor) - exponent;
    return below == upper ? log1p(-exp(outer)) : outer;
}

DEVICE Point beta_point(double x, double a, double b) {
    return {a, b, fma(x, a + b, -a), x * ((a + b) / a), (1 - x) * ((a + b) / b)};
}

DEVICE Point f_point(double f, double a, double b) {
    const double top = f > 1 ? 1 : f < 0 ? 0 : f, bottom = f > 1 ? 1 / f : 1;
    const double excess = f > 2 ? 1 - bottom : (f - 1) * bottom, both = a * top + b * bottom;
    return {a, b, a * excess * (b / both), top * ((a + b) / both), bottom * ((a + b) / both)};
}

DEVICE Point chi2_point(double x, double df) {
    return {df / 2, ENDLESS, (x - df) / 2, x / df, isinf(x) && x > 0 ? 0.0 : 1.0};
}

// An argument is a number, or an array of `size` entries that each serve `run` results in turn.
#define ARGUMENT(name) const real *name, double name##_number, Index name##_run, Index name##_size
#define READ(name) (name ? (double)name[entry / name##_run % name##_size] : name##_number)

extern "C" __global__ void log_tails(Index law, Index count, ARGUMENT(statistic), ARGUMENT(first),
                                     ARGUMENT(second), ARGUMENT(third), real* out) {
    const Index entry = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (entry >= count) return;
    const double x = READ(statistic), one = READ(first), two = READ(second), rest = READ(third);
    bool upper = law != CHI2_BELOW;
    Point at;
    if (law == BETA) {
        upper = !(rest < x);
        at = upper ? beta_point(x, one, two) : beta_point(rest, two, one);
    } else if (law == F) {
        at = f_point(x, one / 2, two / 2);
    } else {
        at = law == NORMAL ? chi2_point(x * x, 1) : chi2_point(x, one);
    }
    double result = log_tail(at, upper, law >= CHI2);
    if (law == NORMAL) result = x > 0 ? result - log(2.0) : log1p(-exp(result) / 2);
    out[entry] = (real)result;
}
