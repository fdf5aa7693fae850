/* Vectors and the one matrix product that the CPU kernels share.
 *
 * Built with -DREAL (float or double), -DFILTERS (a multiple of 16) and -DCHANNELS (of the images).
 * Feature maps are [image][row][column][channel]. Every kernel runs on the calling thread.
 */
#pragma once
#ifndef __clang__
#pragma GCC optimize("no-predictive-commoning") /* it keeps pixels for later taps, and so spills the sums */
#endif
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(VECTOR_BYTES) /* a test's, to try another CPU's width */
#elif defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef REAL real;
enum { LANES = VECTOR_BYTES / sizeof(real), PAIR = FILTERS / LANES % 2 ? 1 : 2, REGISTERS = VECTOR_BYTES == 64 ? 32 : 16 };
typedef real vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
typedef __typeof__(_Generic((real)0, float: (int32_t)0, double: (int64_t)0)) mask __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t choices __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define FOR(i, n) for (int i = 0; i < (n); i++)
#define UNROLLED(i, n) _Pragma("GCC unroll 8") FOR(i, n)
#define EACH_VECTOR(c, n) for (int c = 0; c < (n); c += LANES)
#define AT(pointer) (*(vec *)(pointer))

INLINE vec where(mask condition, vec yes, vec no) { return (vec)((condition & (mask)yes) | (~condition & (mask)no)); }

/* sum[i][j] += sum over k of a[i * a_row + k * a_step] * (vector j of row k of b), in registers. */
INLINE void multiply(int rows, int vectors, int depth, const real *a, int a_row, int a_step,
                     const real *b, int b_step, vec sum[][2]) {
    _Pragma("GCC unroll 4") FOR(k, depth) {
        UNROLLED(i, rows) UNROLLED(j, vectors) sum[i][j] += a[i * a_row + k * a_step] * AT(b + k * b_step + j * LANES);
    }
}

/* `a`, unless `b` is larger. */
INLINE vec larger(vec a, vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if (LANES == 8) return (vec)_mm256_max_ps((__m256)b, (__m256)a);
#endif
    return where(b > a, b, a);
}

/* The largest corner of a 2x2 window, and which it is: the first on a tie, as in PyTorch. */
INLINE vec largest_corner(const vec corner[4], mask *choice) {
    vec upper = larger(corner[0], corner[1]), lower = larger(corner[2], corner[3]);
    mask below = lower > upper, right = (below & (corner[3] > corner[2])) | (~below & (corner[1] > corner[0]));
    *choice = -(below + below + right); /* true is -1 */
    return larger(upper, lower);
}

/* The chosen corner, or zero where the choice names none. */
INLINE vec chosen_corner(const vec corner[4], mask choice) {
    mask picked = {0};
    UNROLLED(k, 4) picked |= (choice == k) & (mask)corner[k];
    return (vec)picked;
}

/* gcc would convert between bytes and floats' masks lane by lane. */
INLINE mask load_choice(const int8_t *from) {
#if defined(__AVX512F__)
    if (LANES == 16) return (mask)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
#elif defined(__AVX2__)
    if (LANES == 8) return (mask)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from));
#endif
    return __builtin_convertvector(*(choices *)from, mask);
}

INLINE void store_choice(int8_t *to, mask choice) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if (LANES == 8) {
        __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)choice), _mm256_extracti128_si256((__m256i)choice, 1));
        _mm_storel_epi64((void *)to, _mm_packs_epi16(halves, halves));
        return;
    }
#endif
    *(choices *)to = __builtin_convertvector(choice, choices);
}
