"""The five papers' experiments. docs/papers.md describes them."""
