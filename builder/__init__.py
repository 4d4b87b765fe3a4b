"""Builds the package from build.toml without Nix."""
