"""The FP8 backward's kernels. docs/algorithm.md has the method."""
