// What every kernel that CuPy generates includes. It is precompiled, so compiler.py removes those
// includes from the kernels.
#include "cuda.h"

#pragma push_macro("alignas")
#undef alignas
#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/math_constants.h>
#pragma pop_macro("alignas")
