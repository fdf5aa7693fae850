/* Products with the Hessian: the derivative of network.c's two passes along a direction v of the weights.
 *
 * Each window's winner and each ReLU stay as the forward pass left them. A name that ends in _dot is such a derivative.
 */
#include "network.h"

typedef struct {
    real *active, *z_grad; /* the gradient of y where its ReLU is on, and that of z */
    NormGradient sums;
    real *filter_dot, *x_dot, *z_dot, *pooled_dot, *y_dot;
    real mean_dot[FILTERS], inverse_deviation_dot[FILTERS], scale_dot[FILTERS];
} BlockTangent;

/* What the loss's gradient leaves for every product, and room for one. */
typedef struct {
    BlockTangent blocks[3];
    real *term; /* the second of two terms, like `filter_term` */
    _Alignas(64) real filter_term[SQUARE];
    _Alignas(64) real folded_grad[FILTERS * PATCH];
    _Alignas(64) real maps[];
} Curvature;

size_t curvature_bytes(int images, int side) {
    return sizeof(Curvature) + ((size_t)map_size(images, side) * 3 / 2 + 3 * SQUARE) * sizeof(real);
}

static void add(real *sum, const real *term, ptrdiff_t size) {
    for (ptrdiff_t at = 0; at < size; at += LANES) AT(sum + at) += AT(term + at);
}

/* The backward pass of the loss, without the later filters' gradients. */
void curvature_begin(const real *x, const real *output_grad, Network *network, Curvature *curvature, Scratch *scratch,
                     int images, int side) {
    real *memory = curvature->maps, *x_dot = take_map(&memory, images, side / 2), *grad = network->grad;
    curvature->term = take_map(&memory, images, side / 2);
    FOR(b, 3) {
        BlockTangent *own = curvature->blocks + b;
        int inner = network->blocks[b].side;
        own->filter_dot = memory, memory += SQUARE;
        own->x_dot = x_dot;
        own->z_grad = take_map(&memory, images, inner), own->z_dot = take_map(&memory, images, inner);
        own->active = take_map(&memory, images, inner / 2), own->pooled_dot = take_map(&memory, images, inner / 2);
        own->y_dot = x_dot = take_map(&memory, images, inner / 2);
    }
    memcpy(grad, output_grad, map_size(images, side / 16) * sizeof(real));
    for (int b = 2; b >= 0; b--) {
        const Block *block = network->blocks + b;
        BlockTangent *own = curvature->blocks + b;
        for (ptrdiff_t at = 0; at < map_size(images, block->side / 2); at += LANES)
            AT(own->active + at) = where(AT(block->y + at) <= 0, (vec){0}, AT(grad + at));
        norm_backward(block, grad, own->z_grad, &own->sums, images);
        conv(own->z_grad, block->filter, grad, scratch, images, block->side, block->side, 1);
    }
    memset(curvature->folded_grad, 0, sizeof curvature->folded_grad);
    stem_weight_grad(x, grad, network->choice, curvature->folded_grad, images, side, side);
}

typedef struct { double taps_dot[INPUTS], inverse_deviation_dot, scale, scale_dot; } FoldTangent;

static FoldTangent fold_tangent(const real *w, const real *v, const Fold *fold, int c) {
    FoldTangent own;
    double half_variance_dot = 0, r = fold->inverse_deviation, gamma = w[FILTERS * INPUTS + c];
    FOR(k, INPUTS) own.taps_dot[k] = v[filter_index(c, k)], half_variance_dot += own.taps_dot[k] * fold->covariance_taps[k];
    own.inverse_deviation_dot = -r * r * r * half_variance_dot;
    own.scale = gamma * r;
    own.scale_dot = v[FILTERS * INPUTS + c] * r + gamma * own.inverse_deviation_dot;
    return own;
}

static void block_tangent(const Block *block, BlockTangent *own, const real *w, const real *v, real *term,
                          Scratch *scratch, int images) {
    int side = block->side;
    signed_filter(block, v, own->filter_dot);
    conv(block->x, own->filter_dot, own->z_dot, scratch, images, side, side, 0);
    conv(own->x_dot, block->filter, term, scratch, images, side, side, 0);
    double sums[2 * FILTERS] = {0}, pixels = (double)images * side * side;
    FOR(n, images) { /* an image at a time, so that the sum is still in the cache */
        ptrdiff_t at = map_size(n, side), window = map_size(n, side / 2);
        add(own->z_dot + at, term + at, map_size(1, side));
        pool(own->z_dot + at, block->z + at, own->pooled_dot + window, block->choice + window, sums, 1, side, side, 0);
    }
    real shift_dot[FILTERS];
    FOR(c, FILTERS) {
        double r = block->inverse_deviation[c], mean_dot = sums[c] / pixels;
        double r_dot = -r * r * r * (sums[FILTERS + c] / pixels - block->mean[c] * mean_dot);
        own->mean_dot[c] = mean_dot, own->inverse_deviation_dot[c] = r_dot;
        own->scale_dot[c] = block->sign[c] * (v[SQUARE + c] * r + w[SQUARE + c] * r_dot);
        shift_dot[c] = v[SQUARE + FILTERS + c] - own->scale_dot[c] * block->mean[c] - block->scale[c] * mean_dot;
    }
    EACH_PIXEL(pixel, map_size(images, side / 2)) EACH_VECTOR(c, FILTERS) {
        ptrdiff_t at = pixel + c;
        vec value = AT(own->scale_dot + c) * AT(block->pooled + at) + AT(block->scale + c) * AT(own->pooled_dot + at);
        AT(own->y_dot + at) = where(AT(block->y + at) <= 0, (vec){0}, value + AT(shift_dot + c));
    }
}

/* The first half of a product: how the last block's output changes along v. */
void curvature_forward(const real *w, const real *v, const real *x, const real *patch_mean, real *output_dot,
                       Network *network, Curvature *curvature, Scratch *scratch, int images, int side) {
    _Alignas(64) real folded_dot[TAPS * FILTERS];
    FOR(c, FILTERS) {
        FoldTangent own = fold_tangent(w, v, network->folds + c, c);
        double shift_dot = v[FILTERS * (INPUTS + 1) + c];
        FOR(k, INPUTS) {
            folded_dot[k * FILTERS + c] = own.taps_dot[k] * own.scale + network->folds[c].taps[k] * own.scale_dot;
            shift_dot -= (double)folded_dot[k * FILTERS + c] * patch_mean[k];
        }
        folded_dot[INPUTS * FILTERS + c] = shift_dot;
    }
    stem(x, folded_dot, curvature->blocks[0].x_dot, network->choice, images, side, side, 0);
    FOR(b, 3) {
        int at = FIRST + b * LATER;
        block_tangent(network->blocks + b, curvature->blocks + b, w + at, v + at, curvature->term, scratch, images);
    }
    memcpy(output_dot, curvature->blocks[2].y_dot, map_size(images, side / 16) * sizeof(real));
}

/* On entry `grad_dot` belongs to the block's output, on return to its input. z_dot becomes that of z's gradient. */
static void block_backward_tangent(const Block *block, BlockTangent *own, real *grad_dot, real *dw_dot,
                                   Curvature *curvature, Scratch *scratch, int images) {
    int side = block->side;
    real *term = curvature->term, *dw_term = curvature->filter_term;
    double beta_dot[FILTERS] = {0}, scale_grad_dot[FILTERS] = {0}, pixels = (double)images * side * side;
    FOR(n, images) EACH_VECTOR(c, FILTERS) {
        vec sum = {0}, product = {0};
        for (ptrdiff_t at = map_size(n, side / 2) + c; at < map_size(n + 1, side / 2); at += FILTERS) {
            vec active = AT(own->active + at), active_dot = where(AT(block->y + at) <= 0, (vec){0}, AT(grad_dot + at));
            sum += active_dot;
            product += active_dot * (AT(block->pooled + at) - AT(block->mean + c))
                       + active * (AT(own->pooled_dot + at) - AT(own->mean_dot + c));
            AT(grad_dot + at) = active_dot * AT(block->scale + c) + active * AT(own->scale_dot + c);
        }
        FOR(lane, LANES) beta_dot[c + lane] += sum[lane], scale_grad_dot[c + lane] += product[lane];
    }
    real shift_dot[FILTERS], slope_dot[FILTERS];
    FOR(c, FILTERS) {
        double r = block->inverse_deviation[c], r_dot = own->inverse_deviation_dot[c];
        double scale = block->scale[c], scale_dot = own->scale_dot[c], scale_grad = own->sums.scale[c];
        dw_dot[SQUARE + c] = block->sign[c] * (scale_grad_dot[c] * r + scale_grad * r_dot);
        dw_dot[SQUARE + FILTERS + c] = beta_dot[c];
        slope_dot[c] = -((scale_grad_dot[c] * scale + scale_grad * scale_dot) * r + 2 * scale_grad * scale * r_dot) * r / pixels;
        shift_dot[c] = -(beta_dot[c] * scale + own->sums.beta[c] * scale_dot) / pixels
                       - slope_dot[c] * block->mean[c] - own->sums.slope[c] * own->mean_dot[c];
    }
    FOR(n, images) {
        ptrdiff_t window = map_size(n, side / 2);
        real *z_dot = own->z_dot + map_size(n, side);
        unpool(grad_dot + window, block->choice + window, shift_dot, own->sums.slope, z_dot, z_dot, 1, side, side);
        EACH_PIXEL(at, map_size(1, side)) EACH_VECTOR(c, FILTERS)
            AT(z_dot + at + c) += AT(slope_dot + c) * AT(block->z + map_size(n, side) + at + c);
    }
    conv_backward(block->x, block->filter, own->z_dot, grad_dot, dw_dot, scratch, images, side, side);
    conv_backward(own->x_dot, own->filter_dot, own->z_grad, term, dw_term, scratch, images, side, side);
    add(grad_dot, term, map_size(images, side));
    add(dw_dot, dw_term, SQUARE);
    signed_filter(block, dw_dot, dw_dot);
}

/* The second half, which follows the first once: from the change of the output's gradient to that of the weights'. */
void curvature_backward(const real *w, const real *v, const real *x, const real *patch_mean,
                        const real *patch_covariance, const real *output_grad_dot, real *dw_dot, Network *network,
                        Curvature *curvature, Scratch *scratch, int images, int side) {
    memcpy(network->grad, output_grad_dot, map_size(images, side / 16) * sizeof(real));
    for (int b = 2; b >= 0; b--)
        block_backward_tangent(network->blocks + b, curvature->blocks + b, network->grad, dw_dot + FIRST + b * LATER,
                               curvature, scratch, images);
    _Alignas(64) real folded_grad_dot[FILTERS * PATCH] = {0};
    stem_weight_grad(x, network->grad, network->choice, folded_grad_dot, images, side, side);
    FOR(c, FILTERS) {
        const Fold *fold = network->folds + c;
        const real *grad = curvature->folded_grad + c * PATCH, *grad_dot = folded_grad_dot + c * PATCH;
        FoldTangent own = fold_tangent(w, v, fold, c);
        double centred[INPUTS], centred_dot[INPUTS], scale_grad = 0, scale_grad_dot = 0;
        double r = fold->inverse_deviation, r_dot = own.inverse_deviation_dot;
        FOR(k, INPUTS) {
            centred[k] = grad[k] - (double)grad[INPUTS] * patch_mean[k];
            centred_dot[k] = grad_dot[k] - (double)grad_dot[INPUTS] * patch_mean[k];
            scale_grad += centred[k] * fold->taps[k];
            scale_grad_dot += centred_dot[k] * fold->taps[k] + centred[k] * own.taps_dot[k];
        }
        double pull = scale_grad * r * r, pull_dot = (scale_grad_dot * r + 2 * scale_grad * r_dot) * r;
        FOR(k, INPUTS) {
            double covariance_taps_dot = 0;
            FOR(l, INPUTS) covariance_taps_dot += patch_covariance[l * INPUTS + k] * own.taps_dot[l];
            dw_dot[filter_index(c, k)] =
                own.scale_dot * (centred[k] - pull * fold->covariance_taps[k])
                + own.scale * (centred_dot[k] - pull_dot * fold->covariance_taps[k] - pull * covariance_taps_dot);
        }
        dw_dot[FILTERS * INPUTS + c] = scale_grad_dot * r + scale_grad * r_dot;
        dw_dot[FILTERS * (INPUTS + 1) + c] = grad_dot[INPUTS];
    }
}

/* Sums over an image at a time, so that float32 never adds many terms. */
static void sum_products(const real *a, const real *b, double *sums, int images, int side) {
    FOR(n, images) EACH_VECTOR(c, FILTERS) {
        vec sum = {0};
        for (ptrdiff_t at = map_size(n, side) + c; at < map_size(n + 1, side); at += FILTERS) sum += AT(a + at) * AT(b + at);
        FOR(lane, LANES) sums[c + lane] += sum[lane];
    }
}

/* The second derivative of gamma / deviation, where the variance's is twice `variance_of_dot`. */
static double scale_second(double gamma, double gamma_dot, double r, double r_dot, double variance_of_dot) {
    return 2 * gamma_dot * r_dot + gamma * (3 * r_dot * r_dot / r - r * r * r * variance_of_dot);
}

static double block_second(const Block *block, const BlockTangent *own, const real *w, const real *v, real *term,
                           Scratch *scratch, int images) {
    int side = block->side;
    double crossed[FILTERS] = {0}, squares[FILTERS] = {0}, moved[FILTERS] = {0}, total = 0;
    conv(own->x_dot, own->filter_dot, term, scratch, images, side, side, 0);
    sum_products(own->z_grad, term, crossed, images, side);
    sum_products(own->z_dot, own->z_dot, squares, images, side);
    sum_products(own->active, own->pooled_dot, moved, images, side / 2);
    FOR(c, FILTERS) {
        double mean_dot = own->mean_dot[c], variance = squares[c] / ((double)images * side * side) - mean_dot * mean_dot;
        double second = scale_second(w[SQUARE + c], v[SQUARE + c], block->inverse_deviation[c],
                                     own->inverse_deviation_dot[c], variance);
        total += 2 * crossed[c] + block->sign[c] * second * own->sums.scale[c]
                 + 2 * own->scale_dot[c] * (moved[c] - mean_dot * own->sums.beta[c]);
    }
    return total;
}

/* In place of the second half: v . Hv alone, for one convolution a block instead of four. It is the sum, over the
 * operations, of each one's own second derivative times the gradient of its result. */
void curvature_along(const real *w, const real *v, const real *patch_mean, const real *patch_covariance, real *result,
                     Network *network, Curvature *curvature, Scratch *scratch, int images, int side) {
    double total = 0;
    FOR(b, 3) {
        int at = FIRST + b * LATER;
        total += block_second(network->blocks + b, curvature->blocks + b, w + at, v + at, curvature->term, scratch, images);
    }
    FOR(c, FILTERS) {
        const Fold *fold = network->folds + c;
        const real *grad = curvature->folded_grad + c * PATCH;
        FoldTangent own = fold_tangent(w, v, fold, c);
        double variance = 0;
        FOR(k, INPUTS) FOR(l, INPUTS) variance += own.taps_dot[k] * patch_covariance[k * INPUTS + l] * own.taps_dot[l];
        double second = scale_second(w[FILTERS * INPUTS + c], v[FILTERS * INPUTS + c], fold->inverse_deviation,
                                     own.inverse_deviation_dot, variance);
        FOR(k, INPUTS)
            total += (grad[k] - (double)grad[INPUTS] * patch_mean[k]) * (2 * own.taps_dot[k] * own.scale_dot + fold->taps[k] * second);
    }
    *result = total;
}
