/* What a forward pass through Conv-4's blocks leaves behind. Weights are one vector, in the order of plain_conv4's. */
#pragma once
#include "kernels.h"

enum { INPUTS = TAPS - 1, SQUARE = 9 * FILTERS * FILTERS, FIRST = FILTERS * (INPUTS + 2), LATER = SQUARE + 2 * FILTERS };
enum { BODY = FIRST + 3 * LATER };

/* y = ReLU(scale * pooled + shift), where `pooled` has the winners of z = filter * x. The filter has gamma's sign. */
typedef struct {
    int side;
    real *filter, *x, *z, *pooled, *y;
    int8_t *choice;
    real sign[FILTERS], mean[FILTERS], inverse_deviation[FILTERS], scale[FILTERS], shift[FILTERS];
} Block;

/* One filter of the first block, whose batch norm is folded into it. */
typedef struct { double taps[INPUTS], covariance_taps[INPUTS], inverse_deviation; } Fold;

typedef struct {
    Fold folds[FILTERS];
    Block blocks[3];
    int8_t *choice;
    real *grad, *z_grad; /* room for a backward pass, which leaves all else as it is */
    _Alignas(64) real folded[TAPS * FILTERS];
    _Alignas(64) real maps[];
} Network;

/* Over a block's pooled map: the gradients of beta and of `scale`, and the slope of z's gradient in z. */
typedef struct {
    double beta[FILTERS], scale[FILTERS];
    real slope[FILTERS];
} NormGradient;

INLINE ptrdiff_t map_size(int images, int side) { return (ptrdiff_t)images * side * side * FILTERS; }

INLINE real *take_map(real **memory, int images, int side) {
    real *map = *memory;
    *memory += map_size(images, side);
    return map;
}

/* A patch is [row][column][channel]; a filter is [channel][row][column]. */
INLINE int filter_index(int filter, int tap) { return filter * INPUTS + tap % CHANNELS * 9 + tap / CHANNELS; }

#define EACH_PIXEL(at, size) for (ptrdiff_t at = 0; at < (size); at += FILTERS)

void signed_filter(const Block *block, const real *w, real *filter);
void normalise(const Block *block, const real *pooled, real *y, int images);
void norm_backward(const Block *block, real *grad, real *z_grad, NormGradient *sums, int images);
