/* What the kernels' files share. Each function is described where it is defined. */
#pragma once
#include "simd.h"

enum { TAPS = 9 * CHANNELS + 1, PATCH = (TAPS + 15) / 16 * 16 };
enum { RUN = 3 * CHANNELS }; /* the part of a patch that lies in one row */
enum { DEAD = 4 }; /* the choice of a window whose ReLU is off */
typedef struct Scratch Scratch;

/* ReLU(the winning corner + bias). With `choose`, records the winner; without, follows `choice`. */
INLINE vec rectified_winner(const vec corner[4], vec bias, int8_t *choice, int choose) {
    mask winner = choose ? (mask){0} : load_choice(choice);
    vec value = (choose ? largest_corner(corner, &winner) : chosen_corner(corner, winner)) + bias;
    mask dead = choose ? value <= 0 : winner == DEAD; /* false for NaN, which must reach the loss */
    if (choose) store_choice(choice, (dead & DEAD) | (~dead & winner));
    return where(dead, (vec){0}, value);
}

void conv(const real *x, const real *w, real *y, Scratch *scratch, int images, int height, int width, int transposed);
void conv_backward(const real *x, const real *w, const real *dy, real *dx, real *dw, Scratch *scratch,
                   int images, int height, int width);
void stem(const real *x, const real *w, real *y, int8_t *choice, int images, int height, int width, int choose);
void stem_weight_grad(const real *x, const real *dy, const int8_t *choice, real *dw, int images, int height, int width);
void pool(const real *u, const real *z, real *pooled, int8_t *choice, double *sums,
          int images, int height, int width, int choose);
void unpool(const real *pooled, const int8_t *choice, const real *shift, const real *scale, const real *z, real *u,
            int images, int height, int width);
