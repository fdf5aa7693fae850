/* The first block, ReLU(max-pool(w * x + b)), without ever storing the full-size feature map.
 *
 * A patch is a pixel's zero-padded 3x3 neighbourhood as [row][column][channel], then a 1 that carries the bias.
 */
#include "kernels.h"

enum { DEAD = 4 };

/* The patches of one row of an image, `stride` apart. The caller zeroes the buffer once. */
static void patches_of_row(const real *image, int height, int width, int row, real *patches, int stride) {
    real padded[(width + 2) * CHANNELS];
    FOR(i, 3) {
        memset(padded, 0, sizeof padded);
        if (row + i >= 1 && row + i <= height)
            memcpy(padded + CHANNELS, image + (ptrdiff_t)(row + i - 1) * width * CHANNELS, width * CHANNELS * sizeof(real));
        FOR(j, width) memcpy(patches + j * stride + 3 * CHANNELS * i, padded + j * CHANNELS, 3 * CHANNELS * sizeof(real));
    }
    FOR(j, width) patches[j * stride + TAPS - 1] = 1;
}

/* Each column holds three slots: the patch of the even row, of the odd row, and zeros for a dead unit. */
enum { COLUMN = 3 * PATCH };

static void patches_of_windows(const real *image, int height, int width, int pooled_row, real *patches) {
    FOR(i, 2) patches_of_row(image, height, width, 2 * pooled_row + i, patches + i * PATCH, COLUMN);
}

/* moments[PATCH][PATCH] += the sum of patch * patch' over all pixels; only the upper triangle is complete. */
void patch_moments(const real *x, double *moments, int images, int height, int width) {
    _Alignas(64) real patches[width * PATCH];
    memset(patches, 0, sizeof patches);
    enum { VECTORS = PATCH / LANES % 2 ? 1 : 2, SPAN = VECTORS * LANES };
    FOR(n, images) FOR(row, height) {
        patches_of_row(x + (ptrdiff_t)n * height * width * CHANNELS, height, width, row, patches, PATCH);
        for (int a = 0; a < TAPS; a += 4) for (int b = a / SPAN * SPAN; b < PATCH; b += SPAN) {
            vec sum[4][2] = {0};
            multiply(4, VECTORS, width, patches + a, 1, PATCH, patches + b, PATCH, sum);
            real row_sum[4][SPAN];
            UNROLLED(i, 4) UNROLLED(j, VECTORS) AT(row_sum[i] + j * LANES) = sum[i][j];
            FOR(i, 4) FOR(j, SPAN) moments[(a + i) * PATCH + b + j] += row_sum[i][j];
        }
    }
}

/* y for w[TAPS][FILTERS]. With `choose`, writes each window's winning corner (or DEAD); without, follows `choice`. */
void stem(const real *x, const real *w, real *y, int32_t *choice, int images, int height, int width, int choose) {
    _Alignas(64) real patches[width * COLUMN];
    memset(patches, 0, sizeof patches);
    FOR(n, images) FOR(row, height / 2) {
        patches_of_windows(x + (ptrdiff_t)n * height * width * CHANNELS, height, width, row, patches);
        FOR(column, width / 2) {
            for (int c = 0; c < FILTERS; c += PAIR * LANES) {
                vec sum[4][2] = {0};
                const real *window = patches + 2 * column * COLUMN;
                _Pragma("GCC unroll 2") FOR(k, TAPS) UNROLLED(i, 4) UNROLLED(j, PAIR)
                    sum[i][j] += window[i % 2 * COLUMN + i / 2 * PATCH + k] * AT(w + k * FILTERS + c + j * LANES);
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
    static const int SLOT[] = {0, COLUMN, PATCH, COLUMN + PATCH, [DEAD] = 2 * PATCH};
    _Alignas(64) real patches[width * COLUMN];
    memset(patches, 0, sizeof patches);
    FOR(n, images) FOR(row, height / 2) {
        patches_of_windows(x + (ptrdiff_t)n * height * width * CHANNELS, height, width, row, patches);
        for (int c = 0; c < FILTERS; c += 2) {
            vec sum[2][PATCH / LANES] = {0};
            FOR(column, width / 2) UNROLLED(i, 2) {
                const real *patch = patches + 2 * column * COLUMN + SLOT[choice[column * FILTERS + c + i]];
                UNROLLED(j, PATCH / LANES) sum[i][j] += dy[column * FILTERS + c + i] * AT(patch + j * LANES);
            }
            UNROLLED(i, 2) UNROLLED(j, PATCH / LANES) AT(dw + (c + i) * PATCH + j * LANES) += sum[i][j];
        }
        dy += width / 2 * FILTERS, choice += width / 2 * FILTERS;
    }
}
