#!/bin/sh
# What the tests leave to an optimised build: a few hundred seeds, and that it prints the same bytes
# as a debug build.
set -eu
cd "$(dirname "$0")/.."

sim() {
    profile=$1
    shift
    cargo run --quiet --locked --profile "$profile" --package millpond-sim -- "$@"
}

sim sim --seeds 500

optimised=$(sim sim --seeds 40 --threads 1)
debug=$(sim dev --seeds 40 --threads 3)
if [ "$optimised" != "$debug" ]; then
    printf 'The builds differ.\n\nOptimised:\n%s\n\nDebug:\n%s\n' "$optimised" "$debug" >&2
    exit 1
fi
