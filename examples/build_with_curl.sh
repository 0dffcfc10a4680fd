#!/bin/sh
# Upload a file, build its index and print the index's id. Requires curl and jq.
# Usage: build_with_curl.sh FILE [LABEL_COLUMN]
# Optional environment variables: TYPICALITY_URL, TYPICALITY_TOKEN
set -eu

file=$1
label_column=${2:-}
service_url=${TYPICALITY_URL:-http://127.0.0.1:8000}

# send_request PATH [CURL_OPTION...]: set $response to the body of /v1/PATH, or print the error and exit.
send_request() {
    path=$1
    shift
    # The token is passed on stdin, because other users can read a process's arguments.
    if ! response=$(echo "Authorization: Bearer ${TYPICALITY_TOKEN:-none}" |
        curl -gsS --fail-with-body --retry 5 -H @- "$@" "$service_url/v1/$path"); then
        printf '%s\n' "$response" >&2
        exit 1
    fi
}

# get_field JQ_FILTER: print a field of $response. After retries it has one body per attempt, so use the last.
get_field() {
    printf '%s' "$response" | jq -rs "last | $1"
}

# The format is the file's suffix, including any compression suffix: "csv" or "csv.gz".
uncompressed_name=${file%.gz}
uncompressed_name=${uncompressed_name%.zst}
format=${uncompressed_name##*.}${file#"$uncompressed_name"}
send_request "uploads?format=$format" -X POST -T "$file"

build_request=$(jq -n --arg data "$(get_field .id)" --arg labels "$label_column" \
    '{data: $data, labels: (if $labels == "" then null else $labels end)}')
send_request builds --json "$build_request"

while [ "$(get_field .state)" = queued ] || [ "$(get_field .state)" = running ]; do
    send_request "jobs/$(get_field .id)?wait=30"
done
if [ "$(get_field .state)" != "done" ]; then
    get_field '.error.detail // .state' >&2
    exit 1
fi
get_field .index
