"""The FP8 backward's kernels. docs/design.md has the method."""
