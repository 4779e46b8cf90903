#!/usr/bin/env bash
# Checks that the models can fail. On a copy of the source, it relaxes each ordering in turn,
# and then drops the head's count of changes, each fence and the wait. Some model must catch each fault.
# Each takes about a minute. `weaken.sh PATTERN` tries only those whose names match.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
pattern=${1:-}
handle=src/alloc/state.rs
lists=src/small/lists.rs
bias=crates/lock/src/exclusion/bias.rs
biased=crates/lock/src/exclusion/biased.rs
sharded=crates/lock/src/sharded.rs
# A folder of its own, so that cargo never takes a faulty build for the real one.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}/weaken")
export CARGO_TARGET_DIR RUST_BACKTRACE=0
ulimit -c 0

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$copy"
cp -R "$root"/{Cargo.lock,Cargo.toml,crates,loom-tests,src} .
for entry in "$root"/*; do
    [[ -e ${entry##*/} ]] || ln -s "$entry" .
done

die() {
    echo "weaken.sh: $*" >&2
    exit 1
}

# Prints the models that fail, and why. Each has its own process, since a failure can abort.
failing_models() {
    local binary model status
    binary=$(cargo test --quiet --package vmpool-loom-tests --test models --no-run \
        --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p') ||
        die "the models do not build"
    for model in $("$binary" --list | sed -n 's/: test$//p'); do
        status=0
        { timeout 120 "$binary" --exact "$model" --nocapture; } &>model.log || status=$?
        case $status in
            0) ;;
            # A panic, or a second one during it.
            101 | 134) echo "    $model: $(sed -n '/panicked at/{n;p;q}' model.log)" ;;
            *) die "$model gave no verdict: exit status $status" ;;
        esac
    done
}

tried=0 missed=0

# Takes a file, a fault's name, and the sed script that makes it.
try_fault() {
    local failures file=$1
    shift
    [[ $1 =~ $pattern ]] || return 0
    tried=$((tried + 1))
    sed -E "$2" "$root/$file" >"$file"
    if cmp -s "$root/$file" "$file"; then
        die "$1: this changes nothing in $file"
    fi
    failures=$(failing_models)
    cp "$root/$file" "$file"
    if [[ $failures ]]; then
        printf '%s: caught by\n%s\n' "$1" "$failures"
    else
        echo "$1: MISSED"
        missed=$((missed + 1))
    fi
}

failures=$(failing_models)
[[ -z $failures ]] || die "these models fail with no fault:"$'\n'"$failures"

# Each ordering outside comments and imports, as LINE:NAME.
strong='\b(Acquire|Release|AcqRel|SeqCst)\b'
for file in "$handle" "$lists" "$bias"; do
    sites=$(sed -E 's|//.*||; /^use /s/.*//' "$file" | grep -noE "$strong") ||
        die "found no ordering in $file"
    previous=
    for site in $sites; do
        line=${site%:*}
        [[ $line == "$previous" ]] && nth=$((nth + 1)) || nth=1
        previous=$line
        try_fault "$file" "${site#*:} at $file:$line relaxed" "${line}s/$strong/Relaxed/$nth"
    done
done
try_fault "$lists" "no count of changes" '/fn with_top/{n;s/.*wrapping_add.*/top.into()/}'
for file in "$lists" "$biased" "$sharded"; do
    try_fault "$file" "no heavy fence in $file" '/ heavy_fence[(][)];/d'
    try_fault "$file" "no wait for the owner in $file" '/wait_until_empty/d'
done
try_fault "$bias" "no light fence" '/ light_fence[(][)];/d'

((tried > 0)) || die "no fault matches $pattern"
((missed == 0)) || die "faults that no model caught: $missed"
echo "The models caught all $tried faults."
