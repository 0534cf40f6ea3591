"""The public classes and functions. They pass entries and options to the engine."""
