"""Runs a call's terms under autograd: on which tokens, and by which schedule."""
