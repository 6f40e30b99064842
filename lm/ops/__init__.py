"""Fast paths, each tested against its plain formula."""
