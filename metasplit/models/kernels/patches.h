/* A patch is a pixel's zero-padded 3x3 neighbourhood as [row][column][channel], then a 1 that carries the bias. */
#pragma once
#include "kernels.h"

/* `count` rows of an image from row `top`, with a border of zeros. The caller zeroes the buffer once. */
static void pad_rows(const real *image, int height, int width, int top, int count, real *rows) {
    FOR(i, count) {
        real *row = rows + (i * (width + 2) + 1) * CHANNELS;
        const real *from = image + (ptrdiff_t)(top + i) * width * CHANNELS;
        if (top + i < 0 || top + i >= height) {
            memset(row, 0, width * CHANNELS * sizeof(real));
            continue;
        }
        int k = 0;
        for (; k + LANES <= width * CHANNELS; k += LANES) {
            __builtin_prefetch(from + k + 2 * width * CHANNELS);
            AT(row + k) = AT(from + k);
        }
        for (; k < width * CHANNELS; k++) row[k] = from[k];
    }
}

/* The patch that begins at `corner` of padded rows. */
INLINE void copy_patch(const real *corner, int width, real *patch) {
    UNROLLED(i, 3) memcpy(patch + RUN * i, corner + i * (width + 2) * CHANNELS, RUN * sizeof(real));
    patch[TAPS - 1] = 1;
}
