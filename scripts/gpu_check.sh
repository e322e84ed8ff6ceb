#!/usr/bin/env bash
# Run the GPU tests and then some suites, in under 8 minutes, going on past failures.
#
#   scripts/gpu_check.sh OUT_DIR [SUITE...]        # SUITE defaults to quick
#
# OUT_DIR gets two files, log.txt and an archive of the runs, as some machines hand back only a few.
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
runs=runs-$(date -u +%Y%m%d-%H%M%S)-$$
most_processes=8
# pytest's status if PYTEST_ADDOPTS leaves it no test.
no_tests=5
failed=0

log() {
    tee -p -a "$out/log.txt"
}

attempt() {
    local limit=$1
    shift
    echo "== $*" | log
    timeout --signal=INT --kill-after=5 "$limit" "$python" -m "$@" 2>&1 | log
    local status=${PIPESTATUS[0]}
    echo "== exit status $status after $SECONDS s" | log
    ((status == 0 || status == no_tests)) || failed=1
}

give_up() {
    echo "== no time left for $1" | log
    failed=1
}

run_tests() {
    local limit=$((tests_end - SECONDS))
    if ((limit > 0)); then
        attempt "$limit" pytest "$@" -q --tb=short --continue-on-collection-errors "$checkout/tests"
    else
        give_up "pytest $*"
    fi
}

mkdir -p "$out/$runs" || exit 2
trap 'tar -czf "$out/$runs.tar.gz" -C "$out" "$runs" && rm -r "${out:?}/$runs" || exit 2' EXIT
attempt 40 hwbench info
if ((test_s > 0)); then
    tests_end=$((SECONDS + test_s))
    # Alone on the card, because some of them time it.
    run_tests -m gpu_only
    parallel=()
    if "$python" -c "import xdist" 2>/dev/null; then
        parallel=(-n "$(nproc)" --maxprocesses "$most_processes")
    fi
    run_tests -m "gpu and not gpu_only" "${parallel[@]}"
fi
left=${#suites[@]}
for suite in "${suites[@]}"; do
    share=$(((total_s - SECONDS) / left--))
    if ((share > report_s)); then
        attempt "$share" hwbench run "$suite" --device cuda --out "$out/$runs" --details \
            --budget $((share - report_s))
    else
        give_up "$suite"
    fi
done
exit $failed
