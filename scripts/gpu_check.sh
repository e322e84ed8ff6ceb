#!/usr/bin/env bash
# Run the GPU tests and then some suites, in under 8 minutes, going on past failures.
#
#   scripts/gpu_check.sh OUT_DIR [SUITE...]        # SUITE defaults to quick
#
# It installs nothing: it runs the checkout with $PYTHON (default python3), and keeps PYTHONPATH,
# which may name pure wheels. TEST_S limits the tests (0 skips them) and TOTAL_S the whole call.
set -u
out=$(realpath -m "${1:?usage: scripts/gpu_check.sh OUT_DIR [SUITE...]}")
shift
suites=("${@:-quick}")
python=${PYTHON:-python3} test_s=${TEST_S:-210} total_s=${TOTAL_S:-465}
checkout=$(realpath "$(dirname "$0")/..")
export PYTHONPATH=$checkout:$checkout/optimizers:$checkout/suites:$checkout/dashboards${PYTHONPATH:+:$PYTHONPATH}
# After a suite's budget: the table, the plots and the page.
report_s=20
failed=0

attempt() {
    local limit=$1
    shift
    echo "== $*" | tee -a "$out/log.txt"
    timeout --signal=INT --kill-after=5 "$limit" "$python" -m "$@" 2>&1 | tee -a "$out/log.txt"
    local status=${PIPESTATUS[0]}
    echo "== exit status $status after $SECONDS s" | tee -a "$out/log.txt"
    ((status == 0)) || failed=1
}

mkdir -p "$out" || exit 2
attempt 40 hwbench info
((test_s == 0)) || attempt "$test_s" pytest -m gpu -q --tb=short --continue-on-collection-errors "$checkout/tests"
left=${#suites[@]}
for suite in "${suites[@]}"; do
    share=$(((total_s - SECONDS) / left--))
    if ((share > report_s)); then
        attempt "$share" hwbench run "$suite" --device cuda --out "$out" --details \
            --budget $((share - report_s))
    else
        echo "== no time left for $suite" | tee -a "$out/log.txt"
        failed=1
    fi
done
exit $failed
