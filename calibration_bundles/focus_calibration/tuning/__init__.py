"""Search a method's settings for those that suit one model and its images."""
