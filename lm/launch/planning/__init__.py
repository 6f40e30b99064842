"""From a sweep to its jobs. Any problem with a job is found here, before the first one starts."""
