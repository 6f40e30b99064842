"""From a sweep to its jobs. Whatever is wrong with one comes out here, before any starts."""
