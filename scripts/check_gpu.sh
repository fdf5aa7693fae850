#!/usr/bin/env bash
# The CUDA tests, then the benchmark, in the active environment. Arguments go to the benchmark.
# Neither needs Hydra, data, or metasplit to be installed.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=.${PYTHONPATH:+:$PYTHONPATH}
python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: PyTorch sees no GPU.")'
status=0
python -m pytest tests/training/test_cuda.py || status=$?
python scripts/benchmark.py device=cuda "$@"
exit $status
