/* stem.c's functions on the tile registers.
 *
 * Pixels are scaled back to bytes, which bfloat16 holds exactly. The weights go in as two pieces, since batch norm is
 * folded into them, and the output is a small difference of large terms.
 */
#include "tiles.h"

enum { BYTE = 255 };

/* `count` values as bytes, and then zeros up to a multiple of 32. */
INLINE void narrow_pixels(const real *from, narrow *to, int count) {
    for (int k = 0; k < count; k += 32) {
        uint32_t inside = count - k < 32 ? (1u << (count - k)) - 1 : -1;
        vec first = (vec)_mm512_maskz_loadu_ps(inside, from + k), second = (vec)_mm512_maskz_loadu_ps(inside >> 16, from + k + 16);
        PAIRS(to + k) = narrowed(first * (real)BYTE, second * (real)BYTE);
    }
}

/* w[row][column][channel][filter] as two pieces of [pair of taps][filter], with taps as [column][row][channel]. */
static void pack_taps(const real *w, pair pieces[2][16 * FILTERS]) {
    FOR(k, 16) EACH_VECTOR(c, FILTERS) {
        vec taps[2] = {0};
        FOR(i, 2) {
            int tap = 2 * k + i;
            if (tap < TAPS - 1) taps[i] = AT(w + (tap % RUN / CHANNELS * RUN + tap / RUN * CHANNELS + tap % CHANNELS) * FILTERS + c) / (real)BYTE;
        }
        pairs high = PAIRS(pieces[0] + k * FILTERS + c) = paired(taps[0], taps[1]);
        PAIRS(pieces[1] + k * FILTERS + c) = paired(taps[0] - (vec)(high << 16), taps[1] - (vec)(high >> 16 << 16));
    }
}

void stem(const real *x, const real *w, real *y, int8_t *choice, int images, int height, int width, int choose) {
    int length = width * CHANNELS, row_size = rounded_up(length, 32) + 32, line_size = (rounded_up(width, 16) + 16) * RUN;
    _Alignas(64) pair pieces[2][16 * FILTERS];
    _Alignas(64) narrow rows[(height + 2) * row_size], lines[2][2 * line_size];
    _Alignas(64) real block[2][32 * 32];
    memset(rows, 0, sizeof rows), memset(lines, 0, sizeof lines);
    configure_tiles(), pack_taps(w, pieces);
    FOR(n, images) {
        FOR(row, height) narrow_pixels(x + ((ptrdiff_t)n * height + row) * length, rows + (row + 1) * row_size, length);
        FOR(row, height / 2) {
            /* A line has three rows as [column][row][channel], so a patch is a run of it. Each copy overshoots. */
            narrow *line = lines[row % 2];
            FOR(j, width) UNROLLED(down, 2) UNROLLED(i, 3)
                memcpy(line + down * line_size + (j + 1) * RUN + i * CHANNELS, rows + (2 * row + down + i) * row_size + j * CHANNELS, 8);
            UNROLLED(down, 2) memset(line + down * line_size + (width + 1) * RUN, 0, 8);
            WRITES_ARE_DONE;
            for (int first = 0; first < width / 2; first += 8) for (int o = 0; o < FILTERS; o += 32) {
                real *sums = block[first / 8 % 2];
                zero_block();
                _tile_loadd(4, line + 2 * first * RUN, 2 * RUN);
                _tile_loadd(5, line + line_size + 2 * first * RUN, 2 * RUN);
                UNROLLED(piece, 2) {
                    _tile_loadd(6, pieces[piece] + o, 4 * FILTERS);
                    _tile_loadd(7, pieces[piece] + o + 16, 4 * FILTERS);
                    _tile_dpbf16ps(0, 4, 6); _tile_dpbf16ps(1, 4, 7); _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
                }
                store_block(sums, 32);
                for (int j = 0; j < 8 && first + j < width / 2; j++) UNROLLED(part, 2) {
                    const real *corner = sums + 64 * j + 16 * part;
                    int c = o + 16 * part, at = (first + j) * FILTERS + c;
                    vec corners[4] = {AT(corner), AT(corner + 32), AT(corner + 512), AT(corner + 544)};
                    __builtin_prefetch(y + at + 32 * FILTERS, 1);
                    AT(y + at) = rectified_winner(corners, AT(w + (TAPS - 1) * FILTERS + c), choice + at, choose);
                }
            }
            y += width / 2 * FILTERS, choice += width / 2 * FILTERS;
        }
    }
    _tile_release();
}

/* A row of pixels into one plane for each channel, `step` apart. Zeros follow, up to a multiple of 16. */
INLINE void split_channels(const real *from, real *planes, int step, int width) {
    const mask lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    EACH_VECTOR(j, width) {
        uint64_t inside = (1ull << (width - j < 16 ? width - j : 16) * CHANNELS) - 1;
        vec parts[3];
        UNROLLED(i, 3) parts[i] = (vec)_mm512_maskz_loadu_ps(inside >> 16 * i, from + j * CHANNELS + 16 * i);
        UNROLLED(c, CHANNELS) {
            __m512i source = (__m512i)(lanes * CHANNELS + c);
            vec early = _mm512_permutex2var_ps(parts[0], source, parts[1]), late = _mm512_permutexvar_ps(source, parts[2]);
            AT(planes + c * step + j) = where((mask)source < 32, early, late);
        }
    }
}

void stem_weight_grad(const real *x, const real *dy, const int8_t *choice, real *dw, int images, int height, int width) {
    int span = rounded_up(width, 32), windows = span / 2;
    /* planes[row][column of the tap][channel][pixel]: the taps of a row's patches are consecutive planes. */
    _Alignas(64) narrow planes[((height + 2) * RUN + 32) * span];
    _Alignas(64) pair winners[2 * windows * FILTERS];
    _Alignas(64) real sums[32 * FILTERS] = {0}, plane[CHANNELS][span + 32];
    memset(planes, 0, sizeof planes), memset(winners, 0, sizeof winners), memset(plane, 0, sizeof plane);
    configure_tiles();
    FOR(n, images) {
        FOR(row, height) {
            const real *from = x + ((ptrdiff_t)n * height + row) * width * CHANNELS;
            split_channels(from, plane[0] + 1, span + 32, width);
            UNROLLED(shift, 3) UNROLLED(c, CHANNELS) narrow_pixels(plane[c] + shift, planes + ((row + 1) * RUN + shift * CHANNELS + c) * span, span);
        }
        vec bias[FILTERS / LANES] = {0};
        FOR(row, height / 2) {
            FOR(j, width / 2) UNROLLED(part, FILTERS / LANES) {
                int at = j * FILTERS + part * LANES;
                __builtin_prefetch(dy + at + 32 * FILTERS);
                mask winner = load_choice(choice + at);
                pairs high = paired((vec){0}, AT(dy + at)), placed = high >> (pairs)((~winner & 1) << 4);
                PAIRS(winners + at) = placed & (pairs)(winner < 2);
                PAIRS(winners + windows * FILTERS + at) = placed & (pairs)(winner >> 1 == 1);
                bias[part] += where(winner == DEAD, (vec){0}, (vec)high);
            }
            WRITES_ARE_DONE;
            for (int o = 0; o < FILTERS; o += 32) {
                load_block(sums + o, FILTERS);
                FOR(down, 2) EACH_VECTOR(j, windows)
                    add_products(planes + (2 * row + down) * RUN * span + 2 * j, windows, winners + (down * windows + j) * FILTERS + o, FILTERS);
                store_block(sums + o, FILTERS);
            }
            dy += width / 2 * FILTERS, choice += width / 2 * FILTERS;
        }
        FOR(c, FILTERS) dw[c * PATCH + TAPS - 1] += bias[c / LANES][c % LANES];
    }
    FOR(c, FILTERS) FOR(k, TAPS - 1) dw[c * PATCH + k] += sums[k * FILTERS + c] / BYTE;
    _tile_release();
}
