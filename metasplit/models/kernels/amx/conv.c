/* winograd.c's functions as direct sums on the tile registers, one image at a time.
 *
 * An image is laid out as one line, with a zero pixel between its rows. Each tap is then a fixed step along that line.
 */
#include <sys/syscall.h>
#include <unistd.h>

#include "tiles.h"

enum { MOST_SIDE = 128, MOST_PIXELS = (MOST_SIDE + 4) * (MOST_SIDE + 1), MATRIX = FILTERS * FILTERS, STRETCH = 128 };

struct Scratch {
    pair filter[9 * MATRIX / 2], transposed[STRETCH * FILTERS];
    real sums[9 * MATRIX];
    narrow line[MOST_PIXELS * FILTERS];
    pair folded_input[MOST_PIXELS / 2 * FILTERS + 2 * MOST_SIDE * FILTERS], folded_grad[MOST_PIXELS / 2 * FILTERS];
};

const size_t scratch_bytes = sizeof(Scratch);

/* Linux lends the tiles only to a process that has asked. */
int request_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

/* From w[out][in][3][3] to [32 outputs][tap][pair of inputs][output]. */
static void pack_filter(const real *w, pair *filter, int transposed) {
    const integers lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    int in_step = transposed ? 9 * FILTERS : 9, out_step = transposed ? 9 : 9 * FILTERS;
    __m512i outputs = (__m512i)(lanes * out_step);
    EACH_VECTOR(o, FILTERS) FOR(in, FILTERS / 2) FOR(k, 9) {
        const real *from = w + o * out_step + 2 * in * in_step + (transposed ? 8 - k : k);
        PAIRS(filter + ((o / 32 * 9 + k) * FILTERS / 2 + in) * 32 + o % 32) =
            paired((vec)_mm512_i32gather_ps(outputs, from, 4), (vec)_mm512_i32gather_ps(outputs, from + in_step, 4));
    }
}

/* The zeros between and around the rows, which no image overwrites. */
static void clear_line(Scratch *scratch, int height, int width) {
    memset(scratch->line, 0, ((height + 2) * (width + 1) + 33) * FILTERS * sizeof(narrow));
}

static void convolve_image(const real *x, real *y, Scratch *scratch, int height, int width) {
    int pitch = width + 1, packed = 0, row = 0, column = 0;
    _Alignas(64) real block[32 * FILTERS];
    for (int first = 0; first < height * pitch; first += 32) {
        /* A row is narrowed shortly before its first use, so that waiting for memory overlaps with the products. */
        for (; packed < height && (packed - 2) * pitch < first + 32; packed++) {
            const real *from = x + packed * width * FILTERS;
            narrow *to = scratch->line + ((packed + 1) * pitch + 1) * FILTERS;
            for (int c = 0; c < width * FILTERS; c += 32) PAIRS(to + c) = narrowed(AT(from + c), AT(from + c + 16));
        }
        WRITES_ARE_DONE;
        for (int o = 0; o < FILTERS; o += 32) {
            const pair *filter = scratch->filter + o * 9 * FILTERS / 2;
            zero_block();
            FOR(down, 3) UNROLLED(part, 3 * FILTERS / 32) {
                add_products(scratch->line + (first + down * pitch) * FILTERS + 32 * part, FILTERS / 2, filter, 32);
                filter += 16 * 32;
            }
            store_block(block + o, FILTERS);
        }
        for (int i = 0; i < 32 && row < height; i++) {
            if (column++ == width) {
                row++, column = 0;
                continue;
            }
            EACH_VECTOR(c, FILTERS) {
                __builtin_prefetch(y + 48 * FILTERS + c, 1);
                __builtin_prefetch(x + ((ptrdiff_t)(row + 4) * width + column) * FILTERS + c, 0, 2);
                AT(y + c) = AT(block + i * FILTERS + c);
            }
            y += FILTERS;
        }
    }
}

void conv(const real *x, const real *w, real *y, Scratch *scratch, int images, int height, int width, int transposed) {
    ptrdiff_t size = height * width * FILTERS;
    configure_tiles(), pack_filter(w, scratch->filter, transposed), clear_line(scratch, height, width);
    FOR(n, images) convolve_image(x + n * size, y + n * size, scratch, height, width);
    _tile_release();
}

/* Rows `first` to `last` of an image, each paired with the row half an image further down. */
static void fold(const real *map, pair *to, int first, int last, int height, int width) {
    int half = (height + 1) / 2, length = width * FILTERS;
    for (int row = first; row <= last; row++, to += length + FILTERS) EACH_VECTOR(c, length) {
        vec upper = row >= 0 && row < height ? AT(map + row * length + c) : (vec){0};
        PAIRS(to + c) = paired(upper, row + half < height ? AT(map + (row + half) * length + c) : (vec){0});
    }
}

/* 16 pixels of 16 channels, into rows of 16 pixels. */
INLINE void transpose(const pair *from, pair *to) {
    const pairs low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    __m512i rows[16], zipped[16];
    _Pragma("GCC unroll 16") FOR(i, 16) rows[i] = (__m512i)PAIRS(from + i * FILTERS);
    UNROLLED(round, 4) {
        _Pragma("GCC unroll 16") FOR(i, 16)
            zipped[i] = _mm512_permutex2var_epi32(rows[i / 2], (__m512i)(low + i % 2 * 8), rows[i / 2 + 8]);
        _Pragma("GCC unroll 16") FOR(i, 16) rows[i] = zipped[i];
    }
    _Pragma("GCC unroll 16") FOR(i, 16) PAIRS(to + 16 * i) = (pairs)rows[i];
}

static void add_weight_grad(const real *x, const real *dy, Scratch *scratch, int height, int width) {
    int pitch = width + 1, half = (height + 1) / 2, pixels = rounded_up(half * pitch, 16);
    fold(x, scratch->folded_input + FILTERS, -1, half, height, width);
    fold(dy, scratch->folded_grad, 0, half - 1, height, width);
    for (int first = 0; first < pixels; first += STRETCH) { /* a stretch stays in the L1 cache for all nine taps */
        int count = pixels - first < STRETCH ? pixels - first : STRETCH;
        EACH_VECTOR(at, count) EACH_VECTOR(o, FILTERS)
            transpose(scratch->folded_grad + (first + at) * FILTERS + o, scratch->transposed + at * FILTERS + 16 * o);
        for (int in = 0; in < FILTERS; in += 32) for (int o = 0; o < FILTERS; o += 32) FOR(k, 9) {
            const pair *inputs = scratch->folded_input + (first + k / 3 * pitch + k % 3) * FILTERS + in;
            real *sums = scratch->sums + k * MATRIX + o * FILTERS + in;
            load_block(sums, FILTERS);
            EACH_VECTOR(at, count) add_products(scratch->transposed + at * FILTERS + 16 * o, 16, inputs + at * FILTERS, FILTERS);
            store_block(sums, FILTERS);
        }
    }
}

void conv_backward(const real *x, const real *w, const real *dy, real *dx, real *dw, Scratch *scratch,
                   int images, int height, int width) {
    ptrdiff_t size = height * width * FILTERS, half = (height + 1) / 2;
    configure_tiles();
    if (w) pack_filter(w, scratch->filter, 1), clear_line(scratch, height, width);
    memset(scratch->sums, 0, sizeof scratch->sums);
    memset(scratch->folded_input, 0, ((half + 2) * (width + 1) + 18) * FILTERS * sizeof(pair));
    memset(scratch->folded_grad, 0, (half * (width + 1) + 16) * FILTERS * sizeof(pair));
    FOR(n, images) {
        if (w) convolve_image(dy + n * size, dx + n * size, scratch, height, width);
        add_weight_grad(x + n * size, dy + n * size, scratch, height, width);
    }
    FOR(cell, MATRIX) FOR(k, 9) dw[cell * 9 + k] = scratch->sums[k * MATRIX + cell];
    _tile_release();
}

void conv_weight_grad(const real *x, const real *dy, real *dw, Scratch *scratch, int images, int height, int width) {
    conv_backward(x, NULL, dy, NULL, dw, scratch, images, height, width);
}
