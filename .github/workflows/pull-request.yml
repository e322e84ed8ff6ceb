# docs/regressions.md describes this job. Its `run` step also works in a clone.
name: pull-request

on: pull_request

permissions:
  contents: read

concurrency:
  group: pull-request-${{ github.ref }}
  cancel-in-progress: true

jobs:
  against-base:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      # HEAD is the pull request merged into its base, and HEAD^ is that base.
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Measure both in turn, and fail on a regression
        run: python3 scripts/bootstrap.py hwbench run nightly --against HEAD^ --format markdown >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: runs
          path: hwbench-runs
          overwrite: true
