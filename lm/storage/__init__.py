"""What is stored on disk: run folders, model folders and sweep records."""
