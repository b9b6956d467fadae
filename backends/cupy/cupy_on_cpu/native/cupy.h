// What every kernel that CuPy generates includes. It is precompiled, so compiler.py removes those
// includes from the kernels.
#include "cuda.h"

#pragma push_macro("alignas")
#undef alignas
#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/math_constants.h>
#pragma pop_macro("alignas")

// What CuPy's float16 needs of <cuda_fp16.h>.
struct __half_raw { unsigned short x; };

struct half {
    _Float16 value;
    half() = default;
    half(double x) : value(x) {}
    half(__half_raw raw) : value(emu::bits_as<_Float16>(raw)) {}
    operator float() const { return value; }
    operator __half_raw() const { return emu::bits_as<__half_raw>(value); }
};

inline unsigned short __half_as_ushort(half x) { return emu::bits_as<unsigned short>(x); }
inline half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }
