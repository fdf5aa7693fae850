#!/usr/bin/env bash
# The CUDA tests, the benchmark, and both methods' default runs to their test scores, in the active environment.
# It needs pytest and metasplit's dependencies, and names those that are missing. It needs no download, and metasplit
# itself need not be installed. Arguments go to the benchmark.
#   REPORT=DIR                      where the files go; runs/gpu-check by default
#   TRAIN_ON="omniglot=DIR ..."     data sets to train on, in place of the generated starter set
set -uo pipefail
report=$(realpath -m "${REPORT:-$(dirname "$0")/../runs/gpu-check}")
project=$(realpath "$(dirname "$0")/..")
export PYTHONPATH=$project${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 TQDM_DISABLE=1
python - <<'PYTHON' || exit
import importlib.util
import sys

needed = "torch torchvision numpy scipy matplotlib tensorboard pydantic filelock tabulate tqdm pylatexenc pytest".split()
packages = {name: name for name in needed} | {"hydra": "hydra-core", "yaml": "pyyaml", "PIL": "pillow"}
if missing := [package for module, package in packages.items() if not importlib.util.find_spec(module)]:
    sys.exit(f"error: This check needs more packages. Run: pip install {' '.join(missing)}")
PYTHON
python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: PyTorch sees no GPU.")' || exit
mkdir -p "$report" || exit

check() {
    local status=0 workers=()
    python -c 'import xdist' 2>/dev/null && workers=(-n "$(($(nproc) > 16 ? 8 : ($(nproc) + 1) / 2))")
    nvidia-smi --query-gpu=name,driver_version,compute_cap,memory.total --format=csv
    python -c 'import triton; print("Triton", triton.__version__)' 2>/dev/null || echo "Triton does not import."
    (cd "$project" && python -m pytest -q -m cuda ${workers[@]+"${workers[@]}"} tests/gpu) || status=$?
    python "$project/scripts/benchmark.py" device=cuda output="$report/benchmark.json" "$@" || status=$?
    python -m metasplit.benchmark.learning ${TRAIN_ON:-} || status=$?
    echo "Took $SECONDS s, and $([ $status = 0 ] && echo passed || echo FAILED)."
    return $status
}

check "$@" 2>&1 | tee "$report/report.txt"
status=$?
echo "Attach $report/report.txt to a bug report. The benchmark's figures and profile are beside it."
exit $status
