"""Benchmarks: each workload beside its peers, in one run. See docs/performance.md."""
