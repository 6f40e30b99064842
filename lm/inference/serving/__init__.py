"""`lm serve`: a model behind OpenAI's protocol."""
