#!/usr/bin/env bash
# Streams a response to stdout, with curl and jq.    ./curl.sh [MODEL] [PROMPT]
set -euo pipefail

jq -n --arg model "${1:-demo/echo}" --arg prompt "${2:-Hello from curl.}" '{$model, $prompt}' |
  curl --silent --show-error --no-buffer "${STREAMWEIR_URL:-http://127.0.0.1:8000}/v1/stream" \
    --header @<(echo "Authorization: Bearer ${STREAMWEIR_API_KEY:-}") --data-binary @- |
  jq --null-input --raw-input --join-output --unbuffered '
    # Strip control characters, so that model output cannot inject terminal escape sequences.
    def strip_controls: gsub("[^\\P{Cc}\n\t]"; "");
    label $ended
    # An HTTP error body is one line of JSON, with the same `error` field as the error event.
    | (inputs | ltrimstr("data: ") | select(startswith("{")) | fromjson
       | if .type == "text_delta" then .delta | strip_controls
         elif .type == "done" then "\n", break $ended
         elif .error then "\n\(.error.code): \(.error.message | strip_controls)\n" | halt_error(1)
         else empty end),
      ("\nThe stream ended without a terminal event.\n" | halt_error(1))'
