"""Model publishing: stores, pre-publish checks and version history."""
