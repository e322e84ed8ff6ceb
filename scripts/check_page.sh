#!/usr/bin/env bash
# Lint and type-check the page's scripts. It needs Node.js 20.19 or later, which users do not.
set -euo pipefail
cd "$(dirname "$0")/../dashboards"

npm ci --ignore-scripts --no-audit --no-fund --prefer-offline --loglevel=error
status=0
node_modules/.bin/oxlint --deny-warnings hwdash/web || status=1
node_modules/.bin/tsc --project tsconfig.json || status=1
exit "$status"
