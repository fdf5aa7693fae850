/* The cross-entropy of Conv-4 and its gradient in one call: the inner loop's step, free of Python and its lock.
 *
 * It follows conv4.py line by line. Weights are one vector, in the order of plain_conv4's parameters.
 */
#include <math.h>

#include "kernels.h"

#define EPSILON 1e-5
enum { INPUTS = TAPS - 1, SQUARE = 9 * FILTERS * FILTERS, FIRST = FILTERS * (INPUTS + 2), LATER = SQUARE + 2 * FILTERS };
enum { BODY = FIRST + 3 * LATER };

typedef struct {
    int side;
    real *filter, *x, *z, *pooled, *y;
    int8_t *choice;
    real sign[FILTERS], mean[FILTERS], inverse_deviation[FILTERS], scale[FILTERS];
} Block;

typedef struct { double taps[INPUTS], covariance_taps[INPUTS], inverse_deviation; } Fold;

static real *take_map(real **memory, int images, int side) {
    real *map = *memory;
    *memory += (ptrdiff_t)images * side * side * FILTERS;
    return map;
}

/* A patch is [row][column][channel]; a filter is [channel][row][column]. */
INLINE int filter_index(int filter, int tap) { return filter * INPUTS + tap % CHANNELS * 9 + tap / CHANNELS; }

static void fold_first_block(const real *w, const real *mean, const real *covariance, Fold *folds, real *folded) {
    const real *gamma = w + FILTERS * INPUTS, *beta = gamma + FILTERS;
    FOR(c, FILTERS) {
        Fold *fold = folds + c;
        double variance = 0, shift = beta[c];
        FOR(k, INPUTS) fold->taps[k] = w[filter_index(c, k)], fold->covariance_taps[k] = 0;
        FOR(l, INPUTS) FOR(k, INPUTS) fold->covariance_taps[k] += covariance[l * INPUTS + k] * fold->taps[l];
        FOR(k, INPUTS) variance += fold->taps[k] * fold->covariance_taps[k];
        fold->inverse_deviation = 1 / sqrt((variance < 0 ? 0 : variance) + EPSILON);
        FOR(k, INPUTS) {
            folded[k * FILTERS + c] = fold->taps[k] * gamma[c] * fold->inverse_deviation;
            shift -= (double)folded[k * FILTERS + c] * mean[k];
        }
        folded[INPUTS * FILTERS + c] = shift;
    }
}

static void unfold_gradient(const real *w, const real *mean, const Fold *folds, const real *folded_grad, real *dw) {
    const real *gamma = w + FILTERS * INPUTS;
    FOR(c, FILTERS) {
        const real *grad = folded_grad + c * PATCH;
        double centred[INPUTS], scale_grad = 0, r = folds[c].inverse_deviation;
        FOR(k, INPUTS) centred[k] = grad[k] - (double)grad[INPUTS] * mean[k], scale_grad += centred[k] * folds[c].taps[k];
        FOR(k, INPUTS) dw[filter_index(c, k)] = gamma[c] * r * (centred[k] - scale_grad * r * r * folds[c].covariance_taps[k]);
        dw[FILTERS * INPUTS + c] = scale_grad * r;
        dw[FILTERS * (INPUTS + 1) + c] = grad[INPUTS];
    }
}

static void block_forward(Block *block, const real *w, Scratch *scratch, int images) {
    const real *gamma = w + SQUARE, *beta = gamma + FILTERS;
    int side = block->side;
    FOR(c, FILTERS) {
        block->sign[c] = copysign(1, gamma[c]);
        FOR(k, 9 * FILTERS) block->filter[c * 9 * FILTERS + k] = block->sign[c] * w[c * 9 * FILTERS + k];
    }
    conv(block->x, block->filter, block->z, scratch, images, side, side, 0);
    double sums[2 * FILTERS] = {0}, pixels = (double)images * side * side;
    pool(block->z, block->z, block->pooled, block->choice, sums, images, side, side, 1);
    real shift[FILTERS];
    FOR(c, FILTERS) {
        double mean = sums[c] / pixels, variance = sums[FILTERS + c] / pixels - mean * mean;
        block->mean[c] = mean;
        block->inverse_deviation[c] = 1 / sqrt((variance < 0 ? 0 : variance) + EPSILON);
        block->scale[c] = fabs(gamma[c]) * block->inverse_deviation[c];
        shift[c] = beta[c] - mean * block->scale[c];
    }
    for (ptrdiff_t at = 0; at < (ptrdiff_t)images * (side / 2) * (side / 2) * FILTERS; at += FILTERS) EACH_VECTOR(c, FILTERS) {
        vec value = AT(block->pooled + at + c) * AT(block->scale + c) + AT(shift + c);
        AT(block->y + at + c) = where(value <= 0, (vec){0}, value);
    }
}

/* On entry `grad` belongs to the block's output, on return to its input. z is overwritten with its own gradient. */
static void block_backward(Block *block, real *grad, real *dw, Scratch *scratch, int images) {
    int side = block->side;
    double beta_grad[FILTERS] = {0}, scale_grad[FILTERS] = {0}, pixels = (double)images * side * side;
    ptrdiff_t image_size = side / 2 * (side / 2) * FILTERS;
    FOR(n, images) EACH_VECTOR(c, FILTERS) {
        vec sum = {0}, product = {0};
        for (ptrdiff_t at = n * image_size + c; at < (n + 1) * image_size; at += FILTERS) {
            vec active = where(AT(block->y + at) <= 0, (vec){0}, AT(grad + at));
            sum += active, product += active * (AT(block->pooled + at) - AT(block->mean + c));
            AT(grad + at) = active * AT(block->scale + c);
        }
        FOR(lane, LANES) beta_grad[c + lane] += sum[lane], scale_grad[c + lane] += product[lane];
    }
    real shift[FILTERS], slope[FILTERS];
    FOR(c, FILTERS) {
        double r = block->inverse_deviation[c];
        dw[SQUARE + c] = scale_grad[c] * block->sign[c] * r;
        dw[SQUARE + FILTERS + c] = beta_grad[c];
        slope[c] = -scale_grad[c] * block->scale[c] * r * r / pixels;
        shift[c] = -beta_grad[c] * block->scale[c] / pixels - slope[c] * block->mean[c];
    }
    unpool(grad, block->choice, shift, slope, block->z, block->z, images, side, side);
    conv_backward(block->x, block->filter, block->z, grad, dw, scratch, images, side, side);
    FOR(c, FILTERS) FOR(k, 9 * FILTERS) dw[c * 9 * FILTERS + k] *= block->sign[c];
}

/* The mean cross-entropy. A row of the head is [channel][pixel]; the features are [pixel][channel]. */
static double head(const real *w, const real *features, const int64_t *labels, real *dw, real *grad,
                   int images, int pixels, int way) {
    int size = pixels * FILTERS;
    double loss = 0, logits[way];
    memset(dw, 0, (size_t)way * (size + 1) * sizeof(real));
    FOR(n, images) {
        real flat[size], flat_grad[size];
        FOR(p, pixels) FOR(c, FILTERS) flat[c * pixels + p] = features[(ptrdiff_t)n * size + p * FILTERS + c];
        double largest = -INFINITY, total = 0;
        FOR(k, way) {
            vec sum = {0};
            EACH_VECTOR(f, size) sum += AT(w + k * size + f) * AT(flat + f);
            logits[k] = w[way * size + k];
            FOR(lane, LANES) logits[k] += sum[lane];
            largest = fmax(largest, logits[k]);
        }
        FOR(k, way) total += exp(logits[k] - largest);
        loss += log(total) + largest - logits[labels[n]];
        memset(flat_grad, 0, sizeof flat_grad);
        FOR(k, way) {
            real error = (exp(logits[k] - largest) / total - (k == labels[n])) / images;
            dw[way * size + k] += error;
            EACH_VECTOR(f, size) AT(dw + k * size + f) += error * AT(flat + f), AT(flat_grad + f) += error * AT(w + k * size + f);
        }
        FOR(p, pixels) FOR(c, FILTERS) grad[(ptrdiff_t)n * size + p * FILTERS + c] = flat_grad[c * pixels + p];
    }
    return loss / images;
}

/* What the forward pass leaves for the backward one. The maps follow it. */
typedef struct {
    Fold folds[FILTERS];
    Block blocks[3];
    int8_t *choice;
    real *grad;
    _Alignas(64) real maps[];
} Network;

size_t network_bytes(int images, int side) {
    return sizeof(Network) + ((size_t)3 * images * side * side * FILTERS / 2 + 3 * SQUARE) * sizeof(real);
}

static size_t output_size(int images, int side) { return (size_t)images * (side / 16) * (side / 16) * FILTERS; }

/* `output` may be NULL. */
void body_forward(const real *w, const real *x, const real *patch_mean, const real *patch_covariance, real *output,
                  Network *network, Scratch *scratch, int images, int side) {
    _Alignas(64) real folded[TAPS * FILTERS];
    real *memory = network->maps, *y = take_map(&memory, images, side / 2);
    network->grad = take_map(&memory, images, side / 2);
    network->choice = (int8_t *)take_map(&memory, images, side / 2);

    fold_first_block(w, patch_mean, patch_covariance, network->folds, folded);
    stem(x, folded, y, network->choice, images, side, side, 1);
    FOR(b, 3) {
        Block *block = network->blocks + b;
        block->side = side >> (b + 1);
        block->x = y;
        block->filter = memory, memory += SQUARE;
        block->z = take_map(&memory, images, block->side);
        block->pooled = take_map(&memory, images, block->side / 2);
        block->choice = (int8_t *)take_map(&memory, images, block->side / 2);
        block->y = y = take_map(&memory, images, block->side / 2);
        block_forward(block, w + FIRST + b * LATER, scratch, images);
    }
    if (output) memcpy(output, y, output_size(images, side) * sizeof(real));
}

/* `output_grad` is NULL where it is in network->grad already. */
void body_backward(const real *w, const real *x, const real *patch_mean, const real *output_grad, real *dw,
                   Network *network, Scratch *scratch, int images, int side) {
    _Alignas(64) real folded_grad[FILTERS * PATCH] = {0};
    if (output_grad) memcpy(network->grad, output_grad, output_size(images, side) * sizeof(real));
    size_t zeros = 0;
    while (zeros < output_size(images, side) && network->grad[zeros] == 0) zeros++;
    if (zeros == output_size(images, side)) { /* behind a zero head, as in a task's first inner step */
        memset(dw, 0, BODY * sizeof(real));
        return;
    }
    for (int b = 2; b >= 0; b--) block_backward(network->blocks + b, network->grad, dw + FIRST + b * LATER, scratch, images);
    stem_weight_grad(x, network->grad, network->choice, folded_grad, images, side, side);
    unfold_gradient(w, patch_mean, network->folds, folded_grad, dw);
}

void loss_and_gradient(const real *w, const real *x, const real *patch_mean, const real *patch_covariance,
                       const int64_t *labels, real *loss, real *dw, Network *network, Scratch *scratch,
                       int images, int side, int way) {
    body_forward(w, x, patch_mean, patch_covariance, NULL, network, scratch, images, side);
    *loss = head(w + BODY, network->blocks[2].y, labels, dw + BODY, network->grad, images, (side / 16) * (side / 16), way);
    body_backward(w, x, patch_mean, NULL, dw, network, scratch, images, side);
}
