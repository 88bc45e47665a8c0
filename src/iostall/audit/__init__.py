"""A desk check of the path to storage: `gather` reads facts, and `checks` judges them without touching anything."""
