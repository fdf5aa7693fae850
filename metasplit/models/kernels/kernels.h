/* What the kernels' files share. Each function is described where it is defined. */
#pragma once
#include "simd.h"

enum { TAPS = 9 * CHANNELS + 1, PATCH = (TAPS + 15) / 16 * 16 };
typedef struct Scratch Scratch;

void conv(const real *x, const real *w, real *y, Scratch *scratch, int images, int height, int width, int transposed);
void conv_backward(const real *x, const real *w, const real *dy, real *dx, real *dw, Scratch *scratch,
                   int images, int height, int width);
void stem(const real *x, const real *w, real *y, int32_t *choice, int images, int height, int width, int choose);
void stem_weight_grad(const real *x, const real *dy, const int32_t *choice, real *dw, int images, int height, int width);
void pool(const real *u, const real *z, real *pooled, int32_t *choice, double *sums,
          int images, int height, int width, int choose);
void unpool(const real *pooled, const int32_t *choice, const real *shift, const real *scale, const real *z, real *u,
            int images, int height, int width);
