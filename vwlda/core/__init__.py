"""Data containers, linear algebra, clustering, serialization, parallel execution and JIT compilation."""
