"""The stored documents, and the changes that may be made to them. No I/O."""
