"""Errors against fp64 on real models."""
