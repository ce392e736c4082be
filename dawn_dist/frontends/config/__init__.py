"""Zoo files, and the models that a command line names."""
