"""The worker for Model Runner V2."""
