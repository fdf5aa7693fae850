/* The first block, ReLU(max-pool(w * x + b)), without ever storing the full-size feature map.
 *
 * A patch is a pixel's zero-padded 3x3 neighbourhood as [row][column][channel], then a 1 that carries the bias.
 */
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

/* sum[i][j] += the products of one row of taps, for four neighbouring pixels of `row`. */
INLINE void multiply_row(const real *row, const real *taps, vec sum[4][2]) {
    _Pragma("GCC unroll 3") FOR(k, RUN) UNROLLED(i, 4) UNROLLED(j, PAIR)
        sum[i][j] += row[i * CHANNELS + k] * AT(taps + k * FILTERS + j * LANES);
}

/* y for w[TAPS][FILTERS]. With `choose`, writes each window's winning corner (or DEAD); without, follows `choice`.
 *
 * Down the rows it is Winograd's F(2, 3): a window's two rows take four rows of products, where the direct sum has six.
 */
void stem(const real *x, const real *w, real *y, int8_t *choice, int images, int height, int width, int choose) {
    enum { ROW = RUN * FILTERS };
    _Alignas(64) real even[ROW], odd[ROW];
    FOR(k, ROW) even[k] = (w[k] + w[2 * ROW + k] + w[ROW + k]) / 2, odd[k] = (w[k] + w[2 * ROW + k] - w[ROW + k]) / 2;
    int stride = (width + 2) * CHANNELS, windows = width / 2;
    int room = stride + 2 * CHANNELS + LANES; /* two windows go together, and the last may have no partner */
    real rows[4 * stride + LANES], mixed[4][room];
    memset(rows, 0, sizeof rows), memset(mixed, 0, sizeof mixed);
    FOR(n, images) FOR(row, height / 2) {
        pad_rows(x + (ptrdiff_t)n * height * width * CHANNELS, height, width, 2 * row - 1, 4, rows);
        EACH_VECTOR(k, stride) {
            vec a = AT(rows + k), b = AT(rows + stride + k), c = AT(rows + 2 * stride + k), d = AT(rows + 3 * stride + k);
            AT(mixed[0] + k) = a - c, AT(mixed[1] + k) = b + c, AT(mixed[2] + k) = c - b, AT(mixed[3] + k) = d - b;
        }
        for (int column = 0; column < windows; column += 2) for (int c = 0; c < FILTERS; c += PAIR * LANES) {
            int left = 2 * column * CHANNELS;
            vec upper[4][2] = {0}, lower[4][2] = {0};
            multiply_row(mixed[1] + left, even + c, upper);
            multiply_row(mixed[2] + left, odd + c, lower);
            UNROLLED(i, 4) UNROLLED(j, PAIR) {
                vec sum = upper[i][j] + lower[i][j];
                lower[i][j] = upper[i][j] - lower[i][j], upper[i][j] = sum;
            }
            multiply_row(mixed[0] + left, w + c, upper);
            multiply_row(mixed[3] + left, w + 2 * ROW + c, lower);
            UNROLLED(i, 2) if (column + i < windows) UNROLLED(j, PAIR) {
                vec corner[4] = {upper[2 * i][j], upper[2 * i + 1][j], lower[2 * i][j], lower[2 * i + 1][j]};
                int filter = c + j * LANES, at = (column + i) * FILTERS + filter;
                AT(y + at) = rectified_winner(corner, AT(w + (TAPS - 1) * FILTERS + filter), choice + at, choose);
            }
        }
        y += windows * FILTERS, choice += windows * FILTERS;
    }
}

/* dw[FILTERS][PATCH] += dy * (the winning patch): a quarter of the work of a dense gradient. */
void stem_weight_grad(const real *x, const real *dy, const int8_t *choice, real *dw, int images, int height, int width) {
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
                mask slot = load_choice(choice + column * FILTERS + c) * PATCH + column * WINDOW;
                *(integers *)(slots + column * FILTERS + c) = __builtin_convertvector(slot, integers);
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
