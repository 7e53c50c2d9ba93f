"""The decoder pipeline: an image and a question in, an answer out."""
