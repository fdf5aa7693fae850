/* The matrices of Winograd's F(m, 3) for m = 4 and 6 (Lavin and Gray, 2016), each as y = Mx along one axis.
 *
 * They evaluate polynomials at 0, ±1, ±2 and infinity, and for m = 6 also at ±1/2.
 */
#pragma once
#include "simd.h"

#define OVER(n) ((real)1 / (n))

INLINE void apply_bt(int m, const vec *x, vec *y) {
    if (m == 4) {
        vec a = x[4] - 4 * x[2], b = x[3] - 4 * x[1], c = x[4] - x[2], d = x[3] - x[1];
        y[0] = 4 * x[0] - 5 * x[2] + x[4];
        y[1] = a + b, y[2] = a - b, y[3] = c + 2 * d, y[4] = c - 2 * d;
        y[5] = 4 * x[1] - 5 * x[3] + x[5];
        return;
    }
    y[0] = x[0] - x[6] + 5.25f * (x[4] - x[2]), y[7] = x[7] - x[1] + 5.25f * (x[3] - x[5]);
    vec a = x[2] + x[6] - 4.25f * x[4], b = x[1] + x[5] - 4.25f * x[3];
    y[1] = a + b, y[2] = a - b;
    a = x[6] + 0.25f * x[2] - 1.25f * x[4], b = x[1] - 5 * x[3] + 4 * x[5];
    y[3] = a + 0.5f * b, y[4] = a - 0.5f * b;
    a = x[6] + 4 * x[2] - 5 * x[4], b = x[5] - 5 * x[3] + 4 * x[1];
    y[5] = a + 0.5f * b, y[6] = a - 0.5f * b;
}

INLINE void apply_at(int m, const vec *x, vec *y) {
    vec a = x[1] + x[2], b = x[1] - x[2], c = x[3] + x[4], d = x[3] - x[4];
    y[0] = x[0] + a + c, y[1] = b + 2 * d, y[2] = a + 4 * c, y[3] = b + 8 * d;
    if (m == 6) {
        vec e = x[5] + x[6], f = x[5] - x[6];
        y[0] += e, y[1] += OVER(2) * f, y[2] += OVER(4) * e, y[3] += OVER(8) * f;
        y[4] = a + 16 * c + OVER(16) * e, y[5] = b + 32 * d + OVER(32) * f;
    }
    y[m - 1] += x[m + 1];
}

INLINE void apply_a(int m, const vec *x, vec *y) {
    vec a = x[0] + x[2], b = x[1] + x[3], c = x[0] + 4 * x[2], d = x[1] + 4 * x[3];
    if (m == 6) {
        vec e = x[0] + OVER(4) * x[2] + OVER(16) * x[4], f = x[1] + OVER(4) * x[3] + OVER(16) * x[5];
        a += x[4], b += x[5], c += 16 * x[4], d += 16 * x[5];
        y[5] = e + OVER(2) * f, y[6] = e - OVER(2) * f;
    }
    y[0] = x[0], y[1] = a + b, y[2] = a - b, y[3] = c + 2 * d, y[4] = c - 2 * d, y[m + 1] = x[m - 1];
}

/* The factors of G's rows for the points 0, ±1 and ±2. */
#define AT_0 (m == 4 ? OVER(4) : 1)
#define AT_1 (m == 4 ? -OVER(6) : -2 * OVER(9))
#define AT_2 (m == 4 ? OVER(24) : OVER(90))
#define AT_HALF (8 * OVER(45))

INLINE void apply_g(int m, const vec *x, vec *y) {
    vec a = x[0] + x[2], b = x[0] + 4 * x[2], c = 4 * x[0] + x[2];
    y[0] = AT_0 * x[0], y[1] = AT_1 * (a + x[1]), y[2] = AT_1 * (a - x[1]);
    y[3] = AT_2 * (b + 2 * x[1]), y[4] = AT_2 * (b - 2 * x[1]), y[m + 1] = x[2];
    if (m == 6) y[5] = AT_HALF * (c + 2 * x[1]), y[6] = AT_HALF * (c - 2 * x[1]);
}

INLINE void apply_gt(int m, const vec *x, vec *y) {
    vec a = AT_1 * (x[1] + x[2]), b = AT_2 * (x[3] + x[4]);
    y[0] = AT_0 * x[0] + a + b, y[1] = AT_1 * (x[1] - x[2]) + 2 * AT_2 * (x[3] - x[4]), y[2] = a + 4 * b + x[m + 1];
    if (m == 6) {
        vec c = AT_HALF * (x[5] + x[6]);
        y[0] += 4 * c, y[1] += 2 * AT_HALF * (x[5] - x[6]), y[2] += c;
    }
}
