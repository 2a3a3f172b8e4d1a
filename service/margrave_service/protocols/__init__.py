"""Wire protocols: decode request bodies and serialize responses."""
