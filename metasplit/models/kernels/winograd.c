/* Padded 3x3 convolution from FILTERS to FILTERS channels, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).
 *
 * A 4x4 tile of output is A'[(G w G') . (B' x B)]A: 36 products for each pair of channels, where the direct sum has 144.
 */
#include "kernels.h"

enum {
    TILES = 24,                   /* transformed together, so that all three buffers stay in the L2 cache */
    PLANE = TILES * FILTERS + 16, /* the padding keeps the 36 planes off each other's cache sets */
    MATRIX = FILTERS * FILTERS + 16,
    AHEAD = 10, /* columns to the right of a square, whose pixels are fetched while it is transformed */
};

struct Scratch { real filter[36 * MATRIX], sums[36 * MATRIX], input[36 * PLANE], output[36 * PLANE], taps[9 * MATRIX]; };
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

typedef struct { ptrdiff_t first, row; int top, left, whole; } Square;

/* A tile's square, starting `border` outside it. */
INLINE Square locate(Grid grid, int tile, int border) {
    int top = tile / grid.columns % grid.rows * 4 - border, left = tile % grid.columns * 4 - border, side = 4 + 2 * border;
    ptrdiff_t first_row = (ptrdiff_t)(tile / grid.columns / grid.rows) * grid.height + top;
    int whole = top >= 0 && left >= 0 && top + side <= grid.height && left + side <= grid.width;
    return (Square){(first_row * grid.width + left) * FILTERS, grid.width * FILTERS, top, left, whole};
}

INLINE ptrdiff_t offset(Square square, int i, int j) { return square.first + i * square.row + j * FILTERS; }

/* The pixel in row i and column j of a square, or `outside` if that lies beyond the image. */
INLINE real *pixel(const real *map, Grid grid, Square square, int i, int j, const real *outside) {
    int inside = ((unsigned)(square.top + i) < (unsigned)grid.height) & ((unsigned)(square.left + j) < (unsigned)grid.width);
    return (real *)(inside ? map + offset(square, i, j) : outside);
}

static const real ZEROS[FILTERS];

#define PLANES(planes) AT(planes + (6 * i + j) * PLANE + t * FILTERS + c)
#define TRANSFORM_TILES(apply, side, map, planes) FOR(t, count) { \
        Square square = locate(grid, first + t, (side - 4) / 2); \
        UNROLLED(i, 4) EACH_VECTOR(c, 4 * FILTERS) __builtin_prefetch(map + offset(square, i + side - 4, AHEAD) + c); \
        if (square.whole) EACH_VECTOR(c, FILTERS) TRANSFORM(apply, side, 6, AT(map + offset(square, i, j) + c), PLANES(planes)); \
        else EACH_VECTOR(c, FILTERS) TRANSFORM(apply, side, 6, AT(pixel(map, grid, square, i, j, ZEROS) + c), PLANES(planes)); \
    }

static void transform_filter(const real *w, Scratch *scratch, int transposed) {
    real *taps = scratch->taps;
    FOR(o, FILTERS) FOR(in, FILTERS) FOR(k, 9) {
        int to = transposed ? ((8 - k) * FILTERS + o) * FILTERS + in : (k * FILTERS + in) * FILTERS + o;
        taps[to] = w[(o * FILTERS + in) * 9 + k];
    }
    EACH_VECTOR(c, FILTERS * FILTERS)
        TRANSFORM(apply_g, 3, 6, AT(taps + (3 * i + j) * FILTERS * FILTERS + c), AT(scratch->filter + (6 * i + j) * MATRIX + c));
}

static void transform_inputs(const real *x, Grid grid, int first, int count, Scratch *scratch) {
    if (count < TILES) memset(scratch->input, 0, sizeof scratch->input); /* the product rounds the tiles up */
    TRANSFORM_TILES(apply_bt, 6, x, scratch->input);
}

/* From the transformed inputs and filter to these tiles of y. */
static void apply_filter(real *y, Grid grid, int first, int count, Scratch *scratch) {
    enum { ROWS = REGISTERS > 16 ? 8 : 6 };
    FOR(p, 36) for (int t = 0; t < count; t += ROWS) for (int c = 0; c < FILTERS; c += PAIR * LANES) {
        vec sum[ROWS][2] = {0};
        multiply(ROWS, PAIR, FILTERS, scratch->input + p * PLANE + t * FILTERS, FILTERS, 1,
                 scratch->filter + p * MATRIX + c, FILTERS, sum);
        UNROLLED(i, ROWS) UNROLLED(j, PAIR) AT(scratch->output + p * PLANE + (t + i) * FILTERS + c + j * LANES) = sum[i][j];
    }
    real discarded[FILTERS];
    FOR(t, count) {
        Square square = locate(grid, first + t, 0);
        if (square.whole) EACH_VECTOR(c, FILTERS) TRANSFORM(apply_at, 6, 4, PLANES(scratch->output), AT(y + offset(square, i, j) + c));
        else EACH_VECTOR(c, FILTERS) TRANSFORM(apply_at, 6, 4, PLANES(scratch->output), AT(pixel(y, grid, square, i, j, discarded) + c));
    }
}

/* y = w * x for w[out][in][3][3]; with `transposed`, the gradient with respect to x instead. */
void conv(const real *x, const real *w, real *y, Scratch *scratch, int images, int height, int width, int transposed) {
    transform_filter(w, scratch, transposed);
    Grid grid = grid_of(height, width);
    for (int first = 0, total = images * grid.rows * grid.columns; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        transform_inputs(x, grid, first, count, scratch);
        apply_filter(y, grid, first, count, scratch);
    }
}

/* The gradient with respect to w, which is G'[sum over tiles of (B' dy B) . (A x A')]G turned by half a circle.
 * Given w, also dx, the gradient with respect to x: it needs the same B' dy B. */
void conv_backward(const real *x, const real *w, const real *dy, real *dx, real *dw, Scratch *scratch,
                   int images, int height, int width) {
    enum { ROWS = REGISTERS / 4 };
    if (w) transform_filter(w, scratch, 1);
    memset(scratch->sums, 0, sizeof scratch->sums);
    Grid grid = grid_of(height, width);
    for (int first = 0, total = images * grid.rows * grid.columns; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        transform_inputs(dy, grid, first, count, scratch);
        TRANSFORM_TILES(apply_a, 4, x, scratch->output);
        FOR(p, 36) for (int o = 0; o < FILTERS; o += ROWS) for (int c = 0; c < FILTERS; c += PAIR * LANES) {
            vec sum[ROWS][2] = {0};
            multiply(ROWS, PAIR, count, scratch->input + p * PLANE + o, 1, FILTERS, scratch->output + p * PLANE + c, FILTERS, sum);
            UNROLLED(i, ROWS) UNROLLED(j, PAIR) AT(scratch->sums + p * MATRIX + (o + i) * FILTERS + c + j * LANES) += sum[i][j];
        }
        if (w) apply_filter(dx, grid, first, count, scratch);
    }
    real *taps = scratch->taps;
    EACH_VECTOR(c, FILTERS * FILTERS)
        TRANSFORM(apply_gt, 6, 3, AT(scratch->sums + (6 * i + j) * MATRIX + c), AT(taps + (3 * i + j) * FILTERS * FILTERS + c));
    FOR(cell, FILTERS * FILTERS) FOR(k, 9) dw[cell * 9 + k] = taps[(8 - k) * FILTERS * FILTERS + cell];
}

void conv_weight_grad(const real *x, const real *dy, real *dw, Scratch *scratch, int images, int height, int width) {
    conv_backward(x, NULL, dy, NULL, dw, scratch, images, height, width);
}
