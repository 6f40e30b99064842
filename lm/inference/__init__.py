"""Using a trained model: sampling, generation and scoring."""
