"""Tasks on Ray: which nodes are usable, where a task goes, and the files that a worker lacks."""
