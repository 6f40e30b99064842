"""The user's own code: finding, snapshotting, fingerprinting and running it."""
