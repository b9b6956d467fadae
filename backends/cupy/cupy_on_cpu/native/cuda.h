// CUDA C++ as host C++: what NVRTC gives every kernel without an include.
#pragma GCC visibility push(default)
#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#pragma GCC visibility pop

#include <type_traits>
#include <utility>

#include "grid.h"

#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)  // which, unlike the keyword, may follow `static`

// Blocks run one at a time, so shared variables can be static. They are all that a module has in
// its .bss section, which the scheduler poisons before each block.
#define __shared__ static
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

constexpr int warpSize = emu::WARP;

namespace emu {

template <class To, class From> To bits_as(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

template <class T> T shuffle(unsigned mask, T value, int lane) {
    static_assert(sizeof value <= 8);
    return bits_as<T>(emu_sync_shuffle(mask, bits_as<unsigned long long>(value), lane));
}

template <class T> T exchange(T* address, T value) {
    const T old = *address;
    *address = value;
    return old;
}

template <class A, class B>
using Common = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>, decltype(A() + B())>;
template <class T> using Like = std::enable_if_t<true, T>;  // takes no part in deduction

template <auto kernel, class Signature = decltype(kernel)> struct Caller;
template <auto kernel, class... Arguments> struct Caller<kernel, void (*)(Arguments...)> {
    static constexpr int sizes[] = {sizeof...(Arguments), sizeof(Arguments)...};
    template <size_t... i> static void unpack(void** given, std::index_sequence<i...>) {
        kernel(*(Arguments*)given[i]...);
    }
    static void call(void** given) { unpack(given, std::index_sequence_for<Arguments...>{}); }
};

}  // namespace emu

// compiler.py appends one of these for each kernel.
#define EMU_ENTRY(name, ...)                                                                   \
    extern "C" __attribute__((visibility("default"))) const emu::Entry emu_entry_##name = {    \
        emu::Caller<__VA_ARGS__>::sizes, emu::Caller<__VA_ARGS__>::call, __bss_start, _end};

// Barriers, votes and shuffles.

inline void __syncthreads() { emu_sync_block(false); }
inline int __syncthreads_count(int predicate) { return emu_sync_block(predicate); }
inline int __syncthreads_or(int predicate) { return emu_sync_block(predicate) > 0; }
inline int __syncthreads_and(int predicate) { return emu_sync_block(!predicate) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emu_sync_warp(mask); }
inline void __threadfence() {}
inline void __threadfence_block() {}

inline unsigned __ballot_sync(unsigned mask, int predicate) { return emu_sync_vote(mask, predicate); }
inline int __any_sync(unsigned mask, int predicate) { return emu_sync_vote(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return emu_sync_vote(mask, !predicate) == 0; }

template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = warpSize) {
    return emu::shuffle(mask, value, (emu_lane & -width) | (lane & (width - 1)));
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = warpSize) {
    return emu::shuffle(mask, value, (emu_lane & (width - 1)) >= by ? emu_lane - by : emu_lane);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = warpSize) {
    return emu::shuffle(mask, value, (emu_lane & (width - 1)) + by < width ? emu_lane + by : emu_lane);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
    const int lane = emu_lane ^ flip;
    return emu::shuffle(mask, value, lane <= (emu_lane | (width - 1)) ? lane : emu_lane);
}

// Arithmetic.

template <class A, class B, class C = emu::Common<A, B>> constexpr C min(A a, B b) {
    return C(a) < C(b) || b != b ? a : b;
}
template <class A, class B, class C = emu::Common<A, B>> constexpr C max(A a, B b) {
    return C(a) > C(b) || b != b ? a : b;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

inline float __int_as_float(int x) { return emu::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return emu::bits_as<float>(x); }
inline int __float_as_int(float x) { return emu::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return emu::bits_as<unsigned>(x); }
inline double __longlong_as_double(long long x) { return emu::bits_as<double>(x); }
inline long long __double_as_longlong(double x) { return emu::bits_as<long long>(x); }
template <class T> T __ldg(const T* address) { return *address; }

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrt(float x) { return rsqrt(double(x)); }
inline float rsqrtf(float x) { return rsqrt(x); }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline float normcdf(float x) { return normcdf(double(x)); }
inline float normcdff(float x) { return normcdf(x); }
inline double erfcx(double x) {
    if (x < 100) return expl((long double)x * x) * erfcl(x);
    const double u = 0.5 / (x * x);  // the asymptotic series, where the product would overflow
    return (1 - u * (1 - 3 * u * (1 - 5 * u * (1 - 7 * u)))) * M_2_SQRTPI / 2 / x;
}
inline float erfcx(float x) { return erfcx(double(x)); }
inline float erfcxf(float x) { return erfcx(x); }

// Atomics: no other thread runs meanwhile.

template <class T> T atomicExch(T* at, emu::Like<T> x) { return emu::exchange(at, x); }
template <class T> T atomicAdd(T* at, emu::Like<T> x) { return emu::exchange<T>(at, *at + x); }
template <class T> T atomicSub(T* at, emu::Like<T> x) { return emu::exchange<T>(at, *at - x); }
template <class T> T atomicAnd(T* at, emu::Like<T> x) { return emu::exchange<T>(at, *at & x); }
template <class T> T atomicOr(T* at, emu::Like<T> x) { return emu::exchange<T>(at, *at | x); }
template <class T> T atomicXor(T* at, emu::Like<T> x) { return emu::exchange<T>(at, *at ^ x); }
template <class T> T atomicMin(T* at, emu::Like<T> x) { return emu::exchange<T>(at, min(*at, x)); }
template <class T> T atomicMax(T* at, emu::Like<T> x) { return emu::exchange<T>(at, max(*at, x)); }
template <class T> T atomicCAS(T* at, emu::Like<T> expected, emu::Like<T> x) {
    return emu::exchange(at, *at == expected ? x : *at);
}

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };
