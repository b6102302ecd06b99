"""Benchmarks. Each times optdsl beside its peers in one run."""
