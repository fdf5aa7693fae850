/* Padded 3x3 convolution from FILTERS to FILTERS channels, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).
 *
 * A 4x4 tile of output is A'[(G w G') . (B' x B)]A: 36 products for each pair of channels, where the direct sum has 144.
 */
#include "kernels.h"

enum {
    TILES = 24,                   /* transformed together, so that all three buffers stay in the L2 cache */
    PLANE = TILES * FILTERS + 16, /* the padding keeps the 36 planes off each other's cache sets */
    MATRIX = FILTERS * FILTERS + 16,
};

struct Scratch { real filter[36 * MATRIX], input[36 * PLANE], output[36 * PLANE], taps[9 * MATRIX]; };
typedef struct { int height, width, rows, columns; } Grid;

const size_t scratch_bytes = sizeof(Scratch);

/* y = B'x, A'x, Ax, Gx and G'x, along one axis. */
INLINE void apply_bt(const vec *x, vec *y) {
    vec a = x[4] - 4 * x[2], b = x[3] - 4 * x[1], c = x[4] - x[2], d = x[3] - x[1];
    y[0] = 4 * x[0] - 5 * x[2] + x[4];
    y[1] = a + b, y[2] = a - b, y[3] = c + 2 * d, y[4] = c - 2 * d;
    y[5] = 4 * x[1] - 5 * x[3] + x[5];
}

INLINE void apply_at(const vec *x, vec *y) {
    vec a = x[1] + x[2], b = x[1] - x[2], c = x[3] + x[4], d = x[3] - x[4];
    y[0] = x[0] + a + c, y[1] = b + 2 * d, y[2] = a + 4 * c, y[3] = b + 8 * d + x[5];
}

INLINE void apply_a(const vec *x, vec *y) {
    vec a = x[0] + x[2], b = x[1] + x[3], c = x[0] + 4 * x[2], d = 2 * x[1] + 8 * x[3];
    y[0] = x[0], y[1] = a + b, y[2] = a - b, y[3] = c + d, y[4] = c - d, y[5] = x[3];
}

INLINE void apply_g(const vec *x, vec *y) {
    vec a = x[0] + x[2], b = x[0] + 4 * x[2];
    y[0] = x[0] / 4, y[1] = (a + x[1]) / -6, y[2] = (a - x[1]) / -6;
    y[3] = (b + 2 * x[1]) / 24, y[4] = (b - 2 * x[1]) / 24, y[5] = x[2];
}

INLINE void apply_gt(const vec *x, vec *y) {
    vec a = (x[1] + x[2]) / 6, b = (x[3] + x[4]) / 24;
    y[0] = x[0] / 4 - a + b, y[1] = (x[2] - x[1]) / 6 + (x[3] - x[4]) / 12, y[2] = 4 * b - a + x[5];
}

/* Transforms a square of side `from` into one of side `to`; i and j are the row and column in LOAD and STORE. */
#define TRANSFORM(apply, from, to, LOAD, STORE) do { \
        vec half[6][6], in[6], out[6]; \
        UNROLLED(j, from) { UNROLLED(i, from) in[i] = LOAD; apply(in, out); UNROLLED(i, to) half[i][j] = out[i]; } \
        UNROLLED(i, to) { apply(half[i], out); UNROLLED(j, to) STORE = out[j]; } \
    } while (0)

INLINE Grid grid_of(int height, int width) { return (Grid){height, width, (height + 3) / 4, (width + 3) / 4}; }

/* The pixels of a tile's square, starting `border` outside it. Those beyond the image point to `outside`. */
INLINE void locate(const real *map, Grid grid, int tile, int border, const real *outside, real *pixel[6][6]) {
    int top = tile / grid.columns % grid.rows * 4 - border, left = tile % grid.columns * 4 - border;
    ptrdiff_t first_row = (ptrdiff_t)(tile / grid.columns / grid.rows) * grid.height;
    UNROLLED(i, 4 + 2 * border) UNROLLED(j, 4 + 2 * border) {
        int inside = (unsigned)(top + i) < (unsigned)grid.height && (unsigned)(left + j) < (unsigned)grid.width;
        pixel[i][j] = (real *)(inside ? map + ((first_row + top + i) * grid.width + left + j) * FILTERS : outside);
    }
}

static const real ZEROS[FILTERS];

static void transform_inputs(const real *x, Grid grid, int first, int count, real *planes) {
    FOR(t, count) {
        real *pixel[6][6];
        locate(x, grid, first + t, 1, ZEROS, pixel);
        EACH_VECTOR(c, FILTERS)
            TRANSFORM(apply_bt, 6, 6, AT(pixel[i][j] + c), AT(planes + (6 * i + j) * PLANE + t * FILTERS + c));
    }
}

/* y = w * x for w[out][in][3][3]; with `transposed`, the gradient with respect to x instead. */
void conv(const real *x, const real *w, real *y, Scratch *scratch, int images, int height, int width, int transposed) {
    real *taps = scratch->taps, discarded[FILTERS];
    FOR(o, FILTERS) FOR(in, FILTERS) FOR(k, 9) {
        int to = transposed ? ((8 - k) * FILTERS + o) * FILTERS + in : (k * FILTERS + in) * FILTERS + o;
        taps[to] = w[(o * FILTERS + in) * 9 + k];
    }
    EACH_VECTOR(c, FILTERS * FILTERS)
        TRANSFORM(apply_g, 3, 6, AT(taps + (3 * i + j) * FILTERS * FILTERS + c), AT(scratch->filter + (6 * i + j) * MATRIX + c));

    Grid grid = grid_of(height, width);
    int total = images * grid.rows * grid.columns;
    for (int first = 0; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        if (count < TILES) memset(scratch->input, 0, sizeof scratch->input); /* the product rounds up to six tiles */
        transform_inputs(x, grid, first, count, scratch->input);
        FOR(p, 36) for (int t = 0; t < count; t += 6) for (int c = 0; c < FILTERS; c += PAIR * LANES) {
            vec sum[6][2] = {0};
            multiply(6, PAIR, FILTERS, scratch->input + p * PLANE + t * FILTERS, FILTERS, 1,
                     scratch->filter + p * MATRIX + c, FILTERS, sum);
            UNROLLED(i, 6) UNROLLED(j, PAIR) AT(scratch->output + p * PLANE + (t + i) * FILTERS + c + j * LANES) = sum[i][j];
        }
        FOR(t, count) {
            real *pixel[6][6];
            locate(y, grid, first + t, 0, discarded, pixel);
            EACH_VECTOR(c, FILTERS)
                TRANSFORM(apply_at, 6, 4, AT(scratch->output + (6 * i + j) * PLANE + t * FILTERS + c), AT(pixel[i][j] + c));
        }
    }
}

/* The gradient with respect to w: G'[sum over tiles of (B' x B) . (A dy A')]G. */
void conv_weight_grad(const real *x, const real *dy, real *dw, Scratch *scratch, int images, int height, int width) {
    memset(scratch->filter, 0, sizeof scratch->filter);
    Grid grid = grid_of(height, width);
    int total = images * grid.rows * grid.columns;
    for (int first = 0; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        transform_inputs(x, grid, first, count, scratch->input);
        FOR(t, count) {
            real *pixel[6][6];
            locate(dy, grid, first + t, 0, ZEROS, pixel);
            EACH_VECTOR(c, FILTERS)
                TRANSFORM(apply_a, 4, 6, AT(pixel[i][j] + c), AT(scratch->output + (6 * i + j) * PLANE + t * FILTERS + c));
        }
        FOR(p, 36) for (int in = 0; in < FILTERS; in += 4) for (int c = 0; c < FILTERS; c += PAIR * LANES) {
            vec sum[4][2] = {0};
            multiply(4, PAIR, count, scratch->input + p * PLANE + in, 1, FILTERS, scratch->output + p * PLANE + c, FILTERS, sum);
            UNROLLED(i, 4) UNROLLED(j, PAIR) AT(scratch->filter + p * MATRIX + (in + i) * FILTERS + c + j * LANES) += sum[i][j];
        }
    }
    real *taps = scratch->taps;
    EACH_VECTOR(c, FILTERS * FILTERS)
        TRANSFORM(apply_gt, 6, 3, AT(scratch->filter + (6 * i + j) * MATRIX + c), AT(taps + (3 * i + j) * FILTERS * FILTERS + c));
    FOR(o, FILTERS) FOR(in, FILTERS) FOR(k, 9) dw[(o * FILTERS + in) * 9 + k] = taps[(k * FILTERS + in) * FILTERS + o];
}
