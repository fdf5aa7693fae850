/* 2x2 max-pooling together with the sums that batch norm needs, and the adjoint of the two. */
#include "kernels.h"

/* pooled = a corner of each window of u: with `choose` the largest, recorded in `choice`; without, the recorded one.
 * sums[2][FILTERS] += the sums of u and of u * z over all pixels, those of an odd last row or column included. */
void pool(const real *u, const real *z, real *pooled, int8_t *choice, double *sums,
          int images, int height, int width, int choose) {
    FOR(n, images) FOR(row, height) {
        real row_sums[2 * FILTERS];
        EACH_VECTOR(c, FILTERS) {
            vec sum = {0}, product = {0};
            FOR(j, width) sum += AT(u + j * FILTERS + c), product += AT(u + j * FILTERS + c) * AT(z + j * FILTERS + c);
            AT(row_sums + c) = sum, AT(row_sums + FILTERS + c) = product;
        }
        FOR(c, 2 * FILTERS) sums[c] += row_sums[c];
        if (row % 2) FOR(column, width / 2) {
            EACH_VECTOR(c, FILTERS) {
                const real *below = u + 2 * column * FILTERS + c, *above = below - width * FILTERS;
                vec corner[4] = {AT(above), AT(above + FILTERS), AT(below), AT(below + FILTERS)};
                mask winner = choose ? (mask){0} : load_choice(choice + c);
                AT(pooled + c) = choose ? largest_corner(corner, &winner) : chosen_corner(corner, winner);
                if (choose) store_choice(choice + c, winner);
            }
            pooled += FILTERS, choice += FILTERS;
        }
        u += width * FILTERS, z += width * FILTERS;
    }
}

/* u = shift + scale * z, plus `pooled` at the recorded corner of each window. */
void unpool(const real *pooled, const int8_t *choice, const real *shift, const real *scale, const real *z, real *u,
            int images, int height, int width) {
    FOR(n, images) FOR(row, height) FOR(column, width) {
        int in_window = row / 2 < height / 2 && column / 2 < width / 2, corner = row % 2 * 2 + column % 2;
        ptrdiff_t window = (((ptrdiff_t)n * (height / 2) + row / 2) * (width / 2) + column / 2) * FILTERS;
        EACH_VECTOR(c, FILTERS) {
            vec value = AT(shift + c) + AT(scale + c) * AT(z + c);
            if (in_window) value += where(load_choice(choice + window + c) == corner, AT(pooled + window + c), (vec){0});
            AT(u + c) = value;
        }
        u += FILTERS, z += FILTERS;
    }
}
