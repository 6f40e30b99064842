"""Speed and memory, against transformers. See docs/performance.md."""
