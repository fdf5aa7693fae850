/* Intel's tile registers (AMX), which multiply bfloat16 factors and sum them in float32.
 *
 * A tile is 16 rows of 64 bytes. A left factor is [16][32 terms], a right one [16 pairs of terms][16][2].
 * Tiles 0 to 3 hold a 32x32 block of sums, 4 and 5 its left factors, and 6 and 7 its right ones.
 */
#pragma once
#include "../kernels.h"

#if !defined(__AMX_BF16__) || !defined(__AVX512BF16__) || FILTERS % 32 || CHANNELS > 3
#error "These kernels need AMX, a multiple of 32 filters, and at most 3 channels."
#endif

typedef uint16_t narrow;
typedef uint32_t pair;
typedef pair pairs __attribute__((vector_size(64), aligned(4), may_alias));
#define PAIRS(pointer) (*(pairs *)(pointer))

/* gcc does not know that a tile's load reads memory. */
#define WRITES_ARE_DONE __asm__ volatile("" ::: "memory")

INLINE void configure_tiles(void) {
    static const _Alignas(64) struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } FULL = {
        1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" :: "m"(FULL));
}

INLINE int rounded_up(int count, int unit) { return (count + unit - 1) / unit * unit; }

/* 32 values, rounded to the nearest. */
INLINE pairs narrowed(vec first, vec second) { return (pairs)_mm512_cvtne2ps_pbh((__m512)second, (__m512)first); }

INLINE pairs paired(vec first, vec second) {
    const pairs order = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (pairs)_mm512_permutexvar_epi16((__m512i)(order | (order + 16) << 16), (__m512i)narrowed(first, second));
}

INLINE void zero_block(void) { _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3); }

#define EACH_SUM_TILE(operation, block, row) do { \
        operation(0, block, 4 * (row)); operation(1, (block) + 16, 4 * (row)); \
        operation(2, (block) + 16 * (row), 4 * (row)); operation(3, (block) + 16 * (row) + 16, 4 * (row)); \
    } while (0)

INLINE void load_block(const real *block, long row) { WRITES_ARE_DONE; EACH_SUM_TILE(_tile_loadd, block, row); }
INLINE void store_block(real *block, long row) { EACH_SUM_TILE(_tile_stored, block, row); WRITES_ARE_DONE; }

/* The block gains 32 terms. A row of `left` is `left_row` pairs long, and one of `right` is `right_row`. */
INLINE void add_products(const void *left, long left_row, const pair *right, long right_row) {
    _tile_loadd(4, left, 4 * left_row);
    _tile_loadd(6, right, 4 * right_row);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right + 16, 4 * right_row);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, (const pair *)left + 16 * left_row, 4 * left_row);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
}
