"""The public classes: `Store`, `Run`, their async forms, and what they return."""
