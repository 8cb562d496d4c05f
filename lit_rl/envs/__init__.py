"""Making environments, and translating their spaces to and from arrays."""
