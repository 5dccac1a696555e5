"""What goes to the model, and what comes back from it and from the user."""
