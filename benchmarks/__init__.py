"""Measure shardinit beside its peers: `python -m benchmarks [name ...]`.

Each benchmark is a module with `run() -> Iterable[Result]`, and has a section of its own in
docs/performance.md.
"""
