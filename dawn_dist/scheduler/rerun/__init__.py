"""A run that goes on from another's records, or from edited IR."""
