"""Writing models for the places where they are served."""
