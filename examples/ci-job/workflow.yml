# A sample for GitHub Actions, to copy to .github/workflows/, with run.sh as ci/sandboxed.sh.
# Set the variable SBX_REPOSITORY to the URL of sbx's git repository. This file has not been run on GitHub.
name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      # The binary and its base image take minutes to build. Change the key to get newer ones.
      - uses: actions/cache@v4
        id: sbx
        with:
          path: |
            ~/.cargo/bin/sbx
            ~/.cache/sbx
          key: sbx-1
      - if: steps.sbx.outputs.cache-hit != 'true'
        run: cargo install --locked --git "$SBX_REPOSITORY" sbx && sbx prepare shell
        env:
          SBX_REPOSITORY: ${{ vars.SBX_REPOSITORY }}
      # A pull request can change this script too. The sandbox confines only the tests and their dependencies.
      - run: ci/sandboxed.sh reports 'npm ci && npm test'
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: sandbox-reports
          path: reports
