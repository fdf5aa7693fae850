/* What one core can do at best, for the benchmark. */
#include "simd.h"

/* Multiplies and adds in registers alone. Returns how often; `sink` keeps the compiler from dropping the work. */
int64_t multiply_adds(real *sink, int rounds) {
    enum { CHAINS = 12 }; /* enough to fill two units with a latency of six cycles */
    vec sum[CHAINS], factor = AT(sink), term = AT(sink + LANES);
    FOR(i, CHAINS) sum[i] = term + (real)i;
    FOR(round, rounds) _Pragma("GCC unroll 12") FOR(i, CHAINS) sum[i] = sum[i] * factor + term;
    FOR(i, CHAINS) AT(sink) += sum[i];
    return (int64_t)rounds * CHAINS * LANES;
}
