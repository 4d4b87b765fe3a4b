name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build-and-upload:
    # Every variant together needs far more disk and time than a standard runner has to spare.
    runs-on: ${{ vars.RELEASE_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 360
    env:
      # The same revision as in flake.nix.
      BUILDER: github:huggingface/kernels/e6916be08ad89ff942726d20a6247ae39f914c03#kernel-builder
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: cachix/install-nix-action@v31
      - uses: cachix/cachix-action@v16
        with:
          name: huggingface
      - name: Build every variant
        # Writing a flake.lock would make the tree dirty, and the libraries' names with it.
        run: nix build --no-write-lock-file --print-build-logs
      - name: Test on the CPU
        run: nix run --no-write-lock-file .#ci-test
      - name: Check the binaries
        run: nix run "$BUILDER" -- check-abi --torch-stable-abi 2.10 .
      - name: Make wheels
        run: ./run wheels result
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl
      - name: Upload to the Hub
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: nix run "$BUILDER" -- upload .
