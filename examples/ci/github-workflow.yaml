# Copy to .github/workflows/specs.yaml in a repository that keeps its records in specs/.
# Set the repository variable BERTH_GIT_URL to where Berth's sources are.
name: specs

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0

      - name: Install Berth
        env:
          BERTH_GIT_URL: ${{ vars.BERTH_GIT_URL }}
        run: cargo install --locked --git "$BERTH_GIT_URL" berthd

      - name: Validate
        run: berth validate --output github specs

      - name: Show what the pull request changes
        if: github.event_name == 'pull_request'
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          git worktree add --detach "$RUNNER_TEMP/base" "$BASE"
          mkdir -p "$RUNNER_TEMP/base/specs"
          # Status 1 only says that there is a difference.
          berth diff --base "$RUNNER_TEMP/base/specs" -f specs >"$RUNNER_TEMP/diff" || [ $? -eq 1 ]
          sed 's/^/    /' "$RUNNER_TEMP/diff" | tee -a "$GITHUB_STEP_SUMMARY"
