/* The cross-entropy of Conv-4 and its gradient in one call: the inner loop's step, free of Python and its lock.
 *
 * It follows conv4.py line by line.
 */
#include <math.h>

#include "network.h"

#define EPSILON 1e-5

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

void signed_filter(const Block *block, const real *w, real *filter) {
    FOR(c, FILTERS) FOR(k, 9 * FILTERS) filter[c * 9 * FILTERS + k] = block->sign[c] * w[c * 9 * FILTERS + k];
}

void normalise(const Block *block, const real *pooled, real *y, int images) {
    EACH_PIXEL(at, map_size(images, block->side / 2)) EACH_VECTOR(c, FILTERS) {
        vec value = AT(pooled + at + c) * AT(block->scale + c) + AT(block->shift + c);
        AT(y + at + c) = where(value <= 0, (vec){0}, value);
    }
}

static void block_forward(Block *block, const real *w, Scratch *scratch, int images) {
    const real *gamma = w + SQUARE, *beta = gamma + FILTERS;
    int side = block->side;
    FOR(c, FILTERS) block->sign[c] = copysign(1, gamma[c]);
    signed_filter(block, w, block->filter);
    conv(block->x, block->filter, block->z, scratch, images, side, side, 0);
    double sums[2 * FILTERS] = {0}, pixels = (double)images * side * side;
    pool(block->z, block->z, block->pooled, block->choice, sums, images, side, side, 1);
    FOR(c, FILTERS) {
        double mean = sums[c] / pixels, variance = sums[FILTERS + c] / pixels - mean * mean;
        block->mean[c] = mean;
        block->inverse_deviation[c] = 1 / sqrt((variance < 0 ? 0 : variance) + EPSILON);
        block->scale[c] = fabs(gamma[c]) * block->inverse_deviation[c];
        block->shift[c] = beta[c] - mean * block->scale[c];
    }
    normalise(block, block->pooled, block->y, images);
}

/* From the gradient of the block's output, which is overwritten, to that of z. `z_grad` may be z itself. */
void norm_backward(const Block *block, real *grad, real *z_grad, NormGradient *sums, int images) {
    int side = block->side;
    *sums = (NormGradient){0};
    FOR(n, images) EACH_VECTOR(c, FILTERS) {
        vec sum = {0}, product = {0};
        for (ptrdiff_t at = map_size(n, side / 2) + c; at < map_size(n + 1, side / 2); at += FILTERS) {
            vec active = where(AT(block->y + at) <= 0, (vec){0}, AT(grad + at));
            sum += active, product += active * (AT(block->pooled + at) - AT(block->mean + c));
            AT(grad + at) = active * AT(block->scale + c);
        }
        FOR(lane, LANES) sums->beta[c + lane] += sum[lane], sums->scale[c + lane] += product[lane];
    }
    real shift[FILTERS];
    FOR(c, FILTERS) {
        double r = block->inverse_deviation[c], pixels = (double)images * side * side;
        sums->slope[c] = -sums->scale[c] * block->scale[c] * r * r / pixels;
        shift[c] = -sums->beta[c] * block->scale[c] / pixels - sums->slope[c] * block->mean[c];
    }
    unpool(grad, block->choice, shift, sums->slope, block->z, z_grad, images, side, side);
}

/* On entry `grad` belongs to the block's output, on return to its input. */
static void block_backward(const Block *block, real *grad, real *z_grad, real *dw, Scratch *scratch, int images) {
    NormGradient sums;
    norm_backward(block, grad, z_grad, &sums, images);
    conv_backward(block->x, block->filter, z_grad, grad, dw, scratch, images, block->side, block->side);
    signed_filter(block, dw, dw);
    FOR(c, FILTERS) {
        dw[SQUARE + c] = sums.scale[c] * block->sign[c] * block->inverse_deviation[c];
        dw[SQUARE + FILTERS + c] = sums.beta[c];
    }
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

size_t network_bytes(int images, int side) {
    return sizeof(Network) + ((size_t)map_size(images, side) * 7 / 4 + 3 * SQUARE) * sizeof(real);
}

static size_t output_size(int images, int side) { return (size_t)images * (side / 16) * (side / 16) * FILTERS; }

/* `output` may be NULL. */
void body_forward(const real *w, const real *x, const real *patch_mean, const real *patch_covariance, real *output,
                  Network *network, Scratch *scratch, int images, int side) {
    real *memory = network->maps, *y = take_map(&memory, images, side / 2);
    network->grad = take_map(&memory, images, side / 2);
    network->z_grad = take_map(&memory, images, side / 2);
    network->choice = (int8_t *)take_map(&memory, images, side / 2);

    fold_first_block(w, patch_mean, patch_covariance, network->folds, network->folded);
    stem(x, network->folded, y, network->choice, images, side, side, 1);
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

/* `output_grad` is NULL where it is in network->grad already. That backward pass is the only one, and overwrites z. */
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
    for (int b = 2; b >= 0; b--) {
        const Block *block = network->blocks + b;
        block_backward(block, network->grad, output_grad ? network->z_grad : block->z, dw + FIRST + b * LATER, scratch, images);
    }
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
