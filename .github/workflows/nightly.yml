# docs/regressions.md describes this job. Every `run` step also works in a clone.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  slow-tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Run the tests that .ci/run leaves out
        run: python3 scripts/bootstrap.py pytest -n auto -m slow

  measure:
    strategy:
      fail-fast: false
      matrix:
        device: [cpu, cuda]
        exclude:
          # Without such a runner, the job would hold the others up for a day.
          - device: ${{ vars.HWBENCH_GPU_RUNNER != 'true' && 'cuda' || 'none' }}
    runs-on: ${{ matrix.device == 'cuda' && fromJSON('["self-hosted", "gpu"]') || 'ubuntu-latest' }}
    timeout-minutes: 60
    env:
      DEVICE: ${{ matrix.device }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Measure
        run: python3 scripts/bootstrap.py hwbench run nightly --device "$DEVICE" --out hwbench-runs
      # A run with a failed case belongs in the history too.
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: runs-${{ matrix.device }}
          path: hwbench-runs/*.jsonl
          if-no-files-found: error
          overwrite: true

  track:
    needs: measure
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
    outputs:
      alarm: ${{ steps.track.outputs.alarm }}
      page: ${{ steps.page.outcome }}
      page-name: github-pages-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v8
        with:
          pattern: runs-*
          merge-multiple: true
          path: hwbench-runs
      - name: Add the runs to the history branch
        run: scripts/history.sh push hwbench-runs
      # With last night's summaries, only tonight's run is parsed. An entry is never overwritten.
      - uses: actions/cache@v5
        with:
          path: ~/.cache/hwbench/history
          key: hwbench-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: hwbench-history-
      # A regression or an unsettled result is an alarm, which the next job looks into.
      - id: track
        name: Write the summary
        run: |
          status=0
          python3 scripts/bootstrap.py hwbench track hwbench-history --format markdown >> "$GITHUB_STEP_SUMMARY" || status=$?
          echo "alarm=$((status != 0))" >> "$GITHUB_OUTPUT"
      - name: Write the dashboard
        if: ${{ !cancelled() }}
        run: python3 scripts/bootstrap.py hwbench dashboard hwbench-history --out hwbench-runs/site/index.html
      - id: page
        if: ${{ !cancelled() }}
        uses: actions/upload-pages-artifact@v5
        with:
          # A job that is run again adds a second artifact, and two of one name cannot be published.
          name: github-pages-${{ github.run_attempt }}
          path: hwbench-runs/site

  confirm:
    needs: track
    if: ${{ !cancelled() && needs.track.outputs.alarm == '1' }}
    strategy:
      fail-fast: false
      matrix:
        device: [cpu, cuda]
        exclude:
          - device: ${{ vars.HWBENCH_GPU_RUNNER != 'true' && 'cuda' || 'none' }}
    runs-on: ${{ matrix.device == 'cuda' && fromJSON('["self-hosted", "gpu"]') || 'ubuntu-latest' }}
    timeout-minutes: 180
    env:
      DEVICE: ${{ matrix.device }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Fetch the history
        run: scripts/history.sh pull
      - name: Measure each alarm against its last good commit, and bisect those that stand
        run: python3 scripts/confirm_alarms.py hwbench-history nightly "$DEVICE" >> "$GITHUB_STEP_SUMMARY"

  publish:
    needs: track
    if: ${{ !cancelled() && needs.track.outputs.page == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
        with:
          artifact_name: ${{ needs.track.outputs.page-name }}
