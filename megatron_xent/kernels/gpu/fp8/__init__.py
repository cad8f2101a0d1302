"""The FP8 backward's kernels. docs/fp8.md has the method."""
