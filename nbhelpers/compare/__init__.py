"""Benchmarks, their stored samples, and statistics over them."""
