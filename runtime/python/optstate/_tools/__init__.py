"""Tools around a checkpoint: rehearsing a run, inferring a schema, and editing an optimizer."""
