"""The handles. The build makes the synchronous ones in `_sync` from these."""
