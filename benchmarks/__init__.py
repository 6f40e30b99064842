"""Speed and memory, against transformers. See docs/methods/performance.md."""
