/* The first block, ReLU(max-pool(w * x + b)), without ever storing the full-size feature map.
 *
 * A patch is a pixel's zero-padded 3x3 neighbourhood as [row][column][channel], then a 1 that carries the bias.
 */
#include "kernels.h"

enum { DEAD = 4 };

enum { RUN = 3 * CHANNELS }; /* the part of a patch that lies in one row */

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

/* Sums of (a patch's top row) * patch', into moments[3][PATCH][PATCH]: where that row is an inner row of the
 * image, its first, and its last. A patch's other rows are other patches' top rows. */
void patch_moments(const real *x, double *moments, int images, int height, int width) {
    _Alignas(64) real patches[width * PATCH], rows[3 * (width + 2) * CHANNELS];
    memset(patches, 0, sizeof patches), memset(rows, 0, sizeof rows);
    enum { VECTORS = PATCH / LANES % 2 ? 1 : 2, SPAN = VECTORS * LANES };
    FOR(n, images) for (int row = 1; row <= height; row++) {
        double *sums = moments + (row == height ? 2 : row == 1) * PATCH * PATCH;
        pad_rows(x + (ptrdiff_t)n * height * width * CHANNELS, height, width, row - 1, 3, rows);
        FOR(column, width) copy_patch(rows + column * CHANNELS, width, patches + column * PATCH);
        for (int a = 0; a < RUN; a += 4) for (int b = 0; b < PATCH; b += SPAN) {
            vec sum[4][2] = {0};
            multiply(4, VECTORS, width, patches + a, 1, PATCH, patches + b, PATCH, sum);
            real row_sum[4][SPAN];
            UNROLLED(i, 4) UNROLLED(j, VECTORS) AT(row_sum[i] + j * LANES) = sum[i][j];
            FOR(i, 4) FOR(j, SPAN) sums[(a + i) * PATCH + b + j] += row_sum[i][j];
        }
    }
}

/* y for w[TAPS][FILTERS]. With `choose`, writes each window's winning corner (or DEAD); without, follows `choice`. */
void stem(const real *x, const real *w, real *y, int32_t *choice, int images, int height, int width, int choose) {
    int stride = (width + 2) * CHANNELS;
    real rows[4 * stride];
    memset(rows, 0, sizeof rows);
    FOR(n, images) FOR(row, height / 2) {
        pad_rows(x + (ptrdiff_t)n * height * width * CHANNELS, height, width, 2 * row - 1, 4, rows);
        FOR(column, width / 2) {
            for (int c = 0; c < FILTERS; c += PAIR * LANES) {
                vec sum[4][2];
                UNROLLED(i, 4) UNROLLED(j, PAIR) sum[i][j] = AT(w + (TAPS - 1) * FILTERS + c + j * LANES);
                FOR(down, 3) {
                    const real *window = rows + down * stride + 2 * column * CHANNELS, *taps = w + down * RUN * FILTERS + c;
                    _Pragma("GCC unroll 3") FOR(k, RUN) UNROLLED(i, 4) UNROLLED(j, PAIR)
                        sum[i][j] += window[i / 2 * stride + i % 2 * CHANNELS + k] * AT(taps + k * FILTERS + j * LANES);
                }
                UNROLLED(j, PAIR) {
                    vec corner[4] = {sum[0][j], sum[1][j], sum[2][j], sum[3][j]};
                    mask winner = choose ? largest_corner(corner) : load_choice(choice + c + j * LANES);
                    vec value = chosen_corner(corner, winner);
                    if (choose) {
                        mask dead = value <= 0; /* false for NaN, which must reach the loss */
                        store_choice(choice + c + j * LANES, (dead & DEAD) | (~dead & winner));
                        value = where(dead, (vec){0}, value);
                    }
                    AT(y + c + j * LANES) = value;
                }
            }
            y += FILTERS, choice += FILTERS;
        }
    }
}

/* dw[FILTERS][PATCH] += dy * (the winning patch): a quarter of the work of a dense gradient. */
void stem_weight_grad(const real *x, const real *dy, const int32_t *choice, real *dw, int images, int height, int width) {
    enum { WINDOW = (DEAD + 1) * PATCH, GROUP = PATCH / LANES > 2 ? 2 : 4 }; /* a patch for each corner, then zeros */
    _Alignas(64) real patches[width / 2 * WINDOW], rows[4 * (width + 2) * CHANNELS];
    int32_t slots[width / 2 * FILTERS]; /* where each winner's patch lies */
    memset(patches, 0, sizeof patches), memset(rows, 0, sizeof rows);
    FOR(n, images) FOR(row, height / 2) {
        pad_rows(x + (ptrdiff_t)n * height * width * CHANNELS, height, width, 2 * row - 1, 4, rows);
        FOR(column, width / 2) {
            UNROLLED(i, 4) copy_patch(rows + (i / 2 * (width + 2) + 2 * column + i % 2) * CHANNELS, width, patches + column * WINDOW + i * PATCH);
            EACH_VECTOR(c, FILTERS) {
                __builtin_prefetch(dy + column * FILTERS + c);
                store_choice(slots + column * FILTERS + c, load_choice(choice + column * FILTERS + c) * PATCH + column * WINDOW);
            }
        }
        for (int c = 0; c < FILTERS; c += GROUP) {
            vec sum[GROUP][PATCH / LANES] = {0};
            FOR(column, width / 2) UNROLLED(i, GROUP) {
                const real *patch = patches + slots[column * FILTERS + c + i];
                UNROLLED(j, PATCH / LANES) sum[i][j] += dy[column * FILTERS + c + i] * AT(patch + j * LANES);
            }
            UNROLLED(i, GROUP) UNROLLED(j, PATCH / LANES) AT(dw + (c + i) * PATCH + j * LANES) += sum[i][j];
        }
        dy += width / 2 * FILTERS, choice += width / 2 * FILTERS;
    }
}
