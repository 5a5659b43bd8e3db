"""Tasks: problems to train on, problems held out, and a checker."""
