/* What the first batch norm's statistics are found from. */
#include "kernels.h"

enum { SPAN = 2 * LANES, NEAR = (5 * CHANNELS + SPAN - 1) / SPAN * SPAN }; /* a pixel and two to either side */

/* Sums over rows of pixels. The product of two taps depends only on how far apart they are, but for a row's two ends. */
typedef struct {
    double products[3][CHANNELS][NEAR]; /* with the near pixels of this row and of the next two */
    double values[CHANNELS];
    double end_products[2][3][CHANNELS][CHANNELS], end_values[2][CHANNELS]; /* within the last column, and the first */
} RowSums;

/* `rows` has three, `stride` apart, with zeros to either side. */
static void add_row(const real *rows, int stride, int width, RowSums *sums) {
    FOR(i, 3) for (int b = 0; b < NEAR; b += SPAN) {
        vec sum[CHANNELS][2] = {0};
        real row_sum[CHANNELS][SPAN];
        multiply(CHANNELS, 2, width, rows, 1, CHANNELS, rows + i * stride - 2 * CHANNELS + b, CHANNELS, sum);
        UNROLLED(c, CHANNELS) UNROLLED(j, 2) AT(row_sum[c] + j * LANES) = sum[c][j];
        FOR(c, CHANNELS) FOR(j, SPAN) sums->products[i][c][b + j] += row_sum[c][j];
    }
    real values[CHANNELS] = {0};
    FOR(column, width) UNROLLED(c, CHANNELS) values[c] += rows[column * CHANNELS + c];
    FOR(c, CHANNELS) sums->values[c] += values[c];
    FOR(end, 2) FOR(c, CHANNELS) {
        const real *pixel = rows + (end ? 0 : (width - 1) * CHANNELS);
        sums->end_values[end][c] += pixel[c];
        FOR(i, 3) FOR(d, CHANNELS) sums->end_products[end][i][c][d] += pixel[c] * pixel[i * stride + d];
    }
}

/* A patch's left taps never see the last column, and its right ones never the first. */
static void spread_over_taps(const RowSums *sums, double *moments) {
    FOR(column, 3) FOR(c, CHANNELS) {
        double *of_tap = moments + (column * CHANNELS + c) * PATCH;
        int outer = column != 1, end = column / 2;
        FOR(i, 3) FOR(other, 3) FOR(d, CHANNELS)
            of_tap[i * RUN + other * CHANNELS + d] = sums->products[i][c][(2 + other - column) * CHANNELS + d]
                                                     - (outer && other == column ? sums->end_products[end][i][c][d] : 0);
        of_tap[TAPS - 1] = sums->values[c] - (outer ? sums->end_values[end][c] : 0);
    }
}

/* Sums of (a patch's top row) * patch', into moments[3][PATCH][PATCH]: where that row is an inner row of the
 * image, its first, and its last. A patch's other rows are other patches' top rows. */
void patch_moments(const real *x, double *moments, int images, int height, int width) {
    int length = width * CHANNELS, stride = length + 2 * CHANNELS;
    real padded[3 * stride + 2 * CHANNELS + NEAR], *rows = padded + 2 * CHANNELS;
    RowSums sums[3] = {0};
    memset(padded, 0, sizeof padded);
    FOR(n, images) FOR(row, height) {
        FOR(i, 3) {
            if (row + i < height) memcpy(rows + i * stride, x + i * length, length * sizeof(real));
            else memset(rows + i * stride, 0, length * sizeof(real));
        }
        add_row(rows, stride, width, sums + (row == height - 1 ? 2 : row == 0));
        x += length;
    }
    FOR(kind, 3) spread_over_taps(sums + kind, moments + kind * PATCH * PATCH);
}
