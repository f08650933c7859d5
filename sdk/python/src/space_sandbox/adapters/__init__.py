"""Sandboxes as other frameworks want them. Each module needs the extra of its name."""
