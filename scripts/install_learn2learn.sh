#!/usr/bin/env bash
# Installs learn2learn 0.2.0 into the active Python environment. Needs a C compiler.
# Its release ships C files that do not compile on Python 3.11 or later, so Cython makes them again.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python -m pip install --quiet cython gym requests scipy setuptools wheel
python -m pip download --quiet --no-deps --no-build-isolation --no-binary learn2learn --dest "$work" learn2learn==0.2.0
tar -xzf "$work"/learn2learn-*.tar.gz -C "$work" --strip-components=1
python -m cython -3 "$work"/learn2learn/data/*.pyx
# Without its dependencies: one of them, qpth, would force NumPy below 2.
CFLAGS=-O0 python -m pip install --quiet --no-deps --no-build-isolation "$work"
