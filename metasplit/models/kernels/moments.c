/* What the first batch norm's statistics are found from. */
#include "patches.h"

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
