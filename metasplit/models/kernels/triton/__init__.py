"""Conv-4's primitives in Triton, for many tasks at once. Only the modules in here import Triton.

A map is [image][row][column][task][filter] in memory, as the portable kernels' maps are. No kernel uses atomics: each
program writes a partial sum, and a later kernel adds those in order, so the same inputs always give the same bits.
"""
