"""Time an engine, and compare it with a baseline. docs/bench.md describes both."""
