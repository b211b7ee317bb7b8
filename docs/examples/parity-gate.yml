# Copy this to .github/workflows/, edit `env`, set the variable SPARSEGATE_URL, and require `verdict`. See docs/ci.md.
name: parity gate

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

env:
  CHECKPOINT: model/ckpt.pt
  CANDIDATE: model/release
  LEDGER: model/sparsegate.ledger # beside the config
  LEDGER_BRANCH: sparsegate-ledger
  SPARSEGATE_URL: ${{ vars.SPARSEGATE_URL }} # git+https://HOST/PATH@COMMIT

# Each run must see every earlier look at the gate's rows, so only one runs at a time.
concurrency:
  group: parity-gate
  cancel-in-progress: false

permissions:
  contents: write # to push the ledger

jobs:
  cpu:
    # A fork cannot push the ledger.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      TOOLCHAIN: build
      TARGETS: ""
    steps: &steps
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install sparsegate
        shell: bash
        run: |
          if [[ ! $SPARSEGATE_URL =~ ^git\+(.+)@([0-9a-f]{40})$ ]]; then
            echo "::error::Set the repository variable SPARSEGATE_URL to git+https://HOST/PATH@COMMIT, with a full commit hash"
            exit 1
          fi
          git init --quiet "$RUNNER_TEMP/sparsegate"
          cd "$RUNNER_TEMP/sparsegate"
          git fetch --quiet --depth 1 -- "${BASH_REMATCH[1]}" "${BASH_REMATCH[2]}"
          git checkout --quiet FETCH_HEAD
          make install PYTHON=python VENV="$RUNNER_TEMP/venv" # at that commit's pins
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - name: Fetch the ledger
        id: ledger
        shell: bash
        run: |
          found=$(git ls-remote origin "refs/heads/$LEDGER_BRANCH") # a failure here must not pass for an empty ledger
          [[ -n $found ]] || exit 0
          git fetch origin "refs/heads/$LEDGER_BRANCH"
          echo "LEDGER_COMMIT=$(git rev-parse FETCH_HEAD)" >> "$GITHUB_ENV"
          kept=$RUNNER_TEMP/sparsegate.ledger
          git show FETCH_HEAD:sparsegate.ledger > "$kept"
          # A ledger only grows, so of two copies one must be the start of the other.
          starts() { cmp --silent --bytes "$(wc -c < "$1")" "$1" "$2"; }
          if [[ ! -f $LEDGER ]] || starts "$LEDGER" "$kept"; then
            cp "$kept" "$LEDGER"
          elif ! starts "$kept" "$LEDGER"; then
            echo "::error::$LEDGER has forked from the branch $LEDGER_BRANCH. Copy sparsegate.ledger from there, and build again"
            exit 1
          fi

      - name: Gate
        shell: bash
        run: |
          targets=()
          for target in $TARGETS; do targets+=(--target "$target"); done
          sparsegate gate "$CHECKPOINT" --candidate "$CANDIDATE" "${targets[@]}" \
            --out parity --junit parity/junit.xml --summary "$GITHUB_STEP_SUMMARY"

      # A refused or cancelled look counts as much as one that passes.
      - name: Keep the ledger
        if: always() && steps.ledger.outcome == 'success'
        shell: bash
        run: |
          [[ -f $LEDGER ]] || exit 0
          tree=$(printf '100644 blob %s\tsparsegate.ledger\n' "$(git hash-object -w "$LEDGER")" | git mktree)
          if [[ -n $LEDGER_COMMIT && $tree == "$(git rev-parse "$LEDGER_COMMIT^{tree}")" ]]; then exit 0; fi
          commit=$(git -c user.name=sparsegate -c user.email=sparsegate@invalid \
            commit-tree "$tree" ${LEDGER_COMMIT:+-p "$LEDGER_COMMIT"} -m "Record the gate of $GITHUB_SHA")
          git push origin "$commit:refs/heads/$LEDGER_BRANCH"

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: parity-${{ github.job }}
          path: parity

  gpu:
    needs: cpu
    # The gate runs the model's own code, which must not come from a fork to your machine.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    env:
      TOOLCHAIN: gpu
      # A named target is never skipped, so a runner that has lost its GPU fails. Add the others that you serve.
      TARGETS: tensorrt
    steps: *steps

  # Require this job and no other: GitHub counts a skipped job as a success, and this one is never skipped.
  verdict:
    needs: [cpu, gpu]
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions: {}
    steps:
      - name: Every gate ran and passed
        shell: bash
        env:
          RESULTS: ${{ join(needs.*.result, ' ') }}
        run: |
          [[ $RESULTS =~ ^success(\ success)*$ ]] && exit 0
          echo "::error::The gate jobs ended as: $RESULTS. They are skipped for a fork, so push its commits to a branch here"
          exit 1
