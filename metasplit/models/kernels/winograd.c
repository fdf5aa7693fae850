/* Padded 3x3 convolution from FILTERS to FILTERS channels, by Winograd's method.
 *
 * An m x m tile of output is A'[(G w G') . (B' x B)]A, which takes (m + 2)^2 products for each pair of channels. That is
 * 2.25 a pixel at m = 4 and 1.78 at m = 6, where the direct sum takes 9.
 */
#include "kernels.h"
#include "winograd.h"

enum {
    TILES = 24,                   /* transformed together, so that their planes stay in the L2 cache */
    PLANE = TILES * FILTERS + 16, /* the padding keeps the planes off each other's cache sets */
    MATRIX = FILTERS * FILTERS + 16,
    WIDEST = 8, /* m + 2 */
    PLANES = WIDEST * WIDEST,
    TILE_ROWS = REGISTERS > 16 ? 8 : 6, /* multiplied together */
    FETCH = VECTOR_BYTES / 8,           /* cache lines for each block of a product */
};

struct Scratch {
    real filter[PLANES * MATRIX], sums[PLANES * MATRIX], input[PLANES * PLANE], output[PLANES * PLANE], taps[9 * MATRIX];
};
typedef struct { int height, width, m, rows, columns, planes; } Grid;

const size_t scratch_bytes = sizeof(Scratch);

INLINE Grid tiled(int height, int width, int m) {
    return (Grid){height, width, m, (height + m - 1) / m, (width + m - 1) / m, (m + 2) * (m + 2)};
}

/* The larger tile has dearer transforms, of the filter too, so it must save some products in each image. */
static Grid grid_of(int height, int width) {
    Grid small = tiled(height, width, 4), large = tiled(height, width, 6);
    return (large.rows * large.columns + 2) * large.planes < small.rows * small.columns * small.planes ? large : small;
}

/* Runs a statement with the tile's size as a constant, m. */
#define WITH_M(grid, ...) do { \
        if (grid.m == 4) { enum { m = 4 }; __VA_ARGS__; } else { enum { m = 6 }; __VA_ARGS__; } \
    } while (0)

/* Transforms a square of side `from` into one of side `to`. SOURCE and TARGET point to the channels of row i, column j. */
#define TRANSFORM(apply, from, to, SOURCE, TARGET) do { \
        _Alignas(64) real half[to][from][FILTERS]; \
        vec in[WIDEST], out[WIDEST]; \
        FOR(j, from) { \
            const real *source[from]; \
            UNROLLED(i, from) source[i] = SOURCE; \
            EACH_VECTOR(c, FILTERS) { \
                UNROLLED(i, from) in[i] = AT(source[i] + c); \
                apply(m, in, out); \
                UNROLLED(i, to) AT(half[i][j] + c) = out[i]; \
            } \
        } \
        FOR(i, to) { \
            real *target[to]; \
            UNROLLED(j, to) target[j] = TARGET; \
            EACH_VECTOR(c, FILTERS) { \
                UNROLLED(j, from) in[j] = AT(half[i][j] + c); \
                apply(m, in, out); \
                UNROLLED(j, to) AT(target[j] + c) = out[j]; \
            } \
        } \
    } while (0)

typedef struct { ptrdiff_t first, row; int top, left; } Square;

/* A tile's square, starting `border` outside it. */
INLINE Square locate(Grid grid, int tile, int border) {
    int top = tile / grid.columns % grid.rows * grid.m - border, left = tile % grid.columns * grid.m - border;
    ptrdiff_t first_row = (ptrdiff_t)(tile / grid.columns / grid.rows) * grid.height + top;
    return (Square){(first_row * grid.width + left) * FILTERS, grid.width * FILTERS, top, left};
}

/* The pixel in row i and column j of a square, or `outside` if that lies beyond the image. */
INLINE real *pixel(const real *map, Grid grid, Square square, int i, int j, const real *outside) {
    int inside = ((unsigned)(square.top + i) < (unsigned)grid.height) & ((unsigned)(square.left + j) < (unsigned)grid.width);
    return (real *)(inside ? map + square.first + i * square.row + j * FILTERS : outside);
}

/* A part of the pixels that a run of tiles covers. The products fetch these for the transforms that follow them. */
typedef struct { const char *next, *end; } Ahead;

static Ahead ahead_of(const real *map, Grid grid, int first, int total) {
    if (first >= total) return (Ahead){0};
    Square from = locate(grid, first, 0), to = locate(grid, first + TILES < total ? first + TILES : total - 1, 0);
    return (Ahead){(const char *)(map + from.first), (const char *)(map + to.first + (grid.m + 1) * to.row)};
}

INLINE void fetch(Ahead *ahead) {
    if (ahead->next >= ahead->end) return;
    UNROLLED(line, FETCH) __builtin_prefetch(ahead->next + 64 * line, 0, 2);
    ahead->next += FETCH * 64;
}

static const real ZEROS[FILTERS];

#define OF_TILE(planes) (planes + ((m + 2) * i + j) * PLANE + t * FILTERS)
#define OF_ROW(matrices) (matrices + ((m + 2) * i + j) * MATRIX + row * FILTERS)
#define TAPS_OF_ROW (scratch->taps + ((3 * i + j) * FILTERS + row) * FILTERS)

static void transform_filter(const real *w, Grid grid, Scratch *scratch, int transposed) {
    FOR(o, FILTERS) FOR(in, FILTERS) FOR(k, 9) {
        int to = transposed ? ((8 - k) * FILTERS + o) * FILTERS + in : (k * FILTERS + in) * FILTERS + o;
        scratch->taps[to] = w[(o * FILTERS + in) * 9 + k];
    }
    FOR(row, FILTERS) WITH_M(grid, TRANSFORM(apply_g, 3, m + 2, TAPS_OF_ROW, OF_ROW(scratch->filter)));
}

static void transform_inputs(const real *x, Grid grid, int first, int count, Scratch *scratch) {
    FOR(t, count) {
        Square square = locate(grid, first + t, 1);
        WITH_M(grid, TRANSFORM(apply_bt, m + 2, m + 2, pixel(x, grid, square, i, j, ZEROS), OF_TILE(scratch->input)));
    }
    if (count % TILE_ROWS) FOR(p, grid.planes) /* the product rounds the tiles up */
        memset(scratch->input + p * PLANE + count * FILTERS, 0, (TILE_ROWS - count % TILE_ROWS) * FILTERS * sizeof(real));
}

/* From the transformed inputs and filter to these tiles of y. */
static void apply_filter(real *y, Grid grid, int first, int count, Scratch *scratch, Ahead ahead, Ahead other) {
    FOR(p, grid.planes) for (int t = 0; t < count; t += TILE_ROWS) for (int c = 0; c < FILTERS; c += PAIR * LANES) {
        vec sum[TILE_ROWS][2] = {0};
        fetch(&ahead), fetch(&other);
        multiply(TILE_ROWS, PAIR, FILTERS, scratch->input + p * PLANE + t * FILTERS, FILTERS, 1,
                 scratch->filter + p * MATRIX + c, FILTERS, sum);
        UNROLLED(i, TILE_ROWS) UNROLLED(j, PAIR) AT(scratch->output + p * PLANE + (t + i) * FILTERS + c + j * LANES) = sum[i][j];
    }
    real discarded[FILTERS];
    FOR(t, count) {
        Square square = locate(grid, first + t, 0);
        WITH_M(grid, TRANSFORM(apply_at, m + 2, m, OF_TILE(scratch->output), pixel(y, grid, square, i, j, discarded)));
    }
}

/* y = w * x for w[out][in][3][3]; with `transposed`, the gradient with respect to x instead. */
void conv(const real *x, const real *w, real *y, Scratch *scratch, int images, int height, int width, int transposed) {
    Grid grid = grid_of(height, width);
    transform_filter(w, grid, scratch, transposed);
    for (int first = 0, total = images * grid.rows * grid.columns; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        transform_inputs(x, grid, first, count, scratch);
        apply_filter(y, grid, first, count, scratch, ahead_of(x, grid, first + TILES, total), ahead_of(y, grid, first, total));
    }
}

/* The gradient with respect to w, which is G'[sum over tiles of (B' dy B) . (A x A')]G turned by half a circle.
 * Given w, also dx, the gradient with respect to x: it needs the same B' dy B. */
void conv_backward(const real *x, const real *w, const real *dy, real *dx, real *dw, Scratch *scratch,
                   int images, int height, int width) {
    enum { ROWS = REGISTERS / 4 };
    Grid grid = grid_of(height, width);
    if (w) transform_filter(w, grid, scratch, 1);
    memset(scratch->sums, 0, grid.planes * MATRIX * sizeof(real));
    for (int first = 0, total = images * grid.rows * grid.columns; first < total; first += TILES) {
        int count = total - first < TILES ? total - first : TILES;
        transform_inputs(dy, grid, first, count, scratch);
        FOR(t, count) {
            Square square = locate(grid, first + t, 0);
            WITH_M(grid, TRANSFORM(apply_a, m, m + 2, pixel(x, grid, square, i, j, ZEROS), OF_TILE(scratch->output)));
        }
        Ahead ahead = ahead_of(x, grid, first + TILES, total);
        FOR(p, grid.planes) for (int o = 0; o < FILTERS; o += ROWS) for (int c = 0; c < FILTERS; c += PAIR * LANES) {
            vec sum[ROWS][2] = {0};
            fetch(&ahead);
            multiply(ROWS, PAIR, count, scratch->input + p * PLANE + o, 1, FILTERS, scratch->output + p * PLANE + c, FILTERS, sum);
            UNROLLED(i, ROWS) UNROLLED(j, PAIR) AT(scratch->sums + p * MATRIX + (o + i) * FILTERS + c + j * LANES) += sum[i][j];
        }
        if (w) apply_filter(dx, grid, first, count, scratch, ahead_of(dy, grid, first + TILES, total), ahead_of(dx, grid, first, total));
    }
    FOR(row, FILTERS) WITH_M(grid, TRANSFORM(apply_gt, m + 2, 3, OF_ROW(scratch->sums), TAPS_OF_ROW));
    FOR(cell, FILTERS * FILTERS) FOR(k, 9) dw[cell * 9 + k] = scratch->taps[(8 - k) * FILTERS * FILTERS + cell];
}

void conv_weight_grad(const real *x, const real *dy, real *dw, Scratch *scratch, int images, int height, int width) {
    conv_backward(x, NULL, dy, NULL, dw, scratch, images, height, width);
}
