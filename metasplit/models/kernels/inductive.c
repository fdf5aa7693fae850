/* The blocks on other images, with the statistics of a pass that has been made. No image affects another. */
#include "network.h"

enum { GROUP = 4 }; /* images that go through all the blocks together, so that their maps stay in the cache */

size_t inductive_bytes(int side) { return (size_t)3 * map_size(GROUP, side / 2) * sizeof(real); }

void body_inductive(const real *x, real *output, const Network *network, real *memory, Scratch *scratch,
                    int images, int side) {
    real *y = take_map(&memory, GROUP, side / 2), *z = take_map(&memory, GROUP, side / 2);
    int8_t *choice = (int8_t *)memory;
    for (int first = 0; first < images; first += GROUP) {
        int count = images - first < GROUP ? images - first : GROUP;
        stem(x + (ptrdiff_t)first * side * side * CHANNELS, network->folded, y, choice, count, side, side, 1);
        FOR(b, 3) {
            const Block *block = network->blocks + b;
            double unused[2 * FILTERS] = {0};
            conv(y, block->filter, z, scratch, count, block->side, block->side, 0);
            pool(z, z, y, choice, unused, count, block->side, block->side, 1);
            normalise(block, y, b < 2 ? y : output + map_size(first, side / 16), count);
        }
    }
}
