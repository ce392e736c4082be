"""A task on one node, and the watched child process that runs each stage."""
