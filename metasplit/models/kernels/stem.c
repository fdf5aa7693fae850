/* The first block, ReLU(max-pool(w * x + b)), without ever storing the full-size feature map. */
#include "patches.h"

/* y for w[TAPS][FILTERS]. With `choose`, writes each window's winning corner (or DEAD); without, follows `choice`. */
void stem(const real *x, const real *w, real *y, int8_t *choice, int images, int height, int width, int choose) {
    int stride = (width + 2) * CHANNELS;
    real rows[4 * stride];
    memset(rows, 0, sizeof rows);
    FOR(n, images) FOR(row, height / 2) {
        pad_rows(x + (ptrdiff_t)n * height * width * CHANNELS, height, width, 2 * row - 1, 4, rows);
        FOR(column, width / 2) {
            for (int c = 0; c < FILTERS; c += PAIR * LANES) {
                vec sum[4][2] = {0};
                FOR(down, 3) {
                    const real *window = rows + down * stride + 2 * column * CHANNELS, *taps = w + down * RUN * FILTERS + c;
                    _Pragma("GCC unroll 3") FOR(k, RUN) UNROLLED(i, 4) UNROLLED(j, PAIR)
                        sum[i][j] += window[i / 2 * stride + i % 2 * CHANNELS + k] * AT(taps + k * FILTERS + j * LANES);
                }
                UNROLLED(j, PAIR) {
                    vec corner[4] = {sum[0][j], sum[1][j], sum[2][j], sum[3][j]};
                    int at = c + j * LANES;
                    AT(y + at) = rectified_winner(corner, AT(w + (TAPS - 1) * FILTERS + at), choice + at, choose);
                }
            }
            y += FILTERS, choice += FILTERS;
        }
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
