"""A job as the runtime holds it, with its state, its order and its place."""
