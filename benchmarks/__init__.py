"""Times this package beside its peers. docs/benchmarks.md gives the method."""
