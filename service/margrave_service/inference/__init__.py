"""Model loading, admission control and batching, independent of HTTP."""
