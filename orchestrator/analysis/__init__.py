"""Results that are derived from a finished fit and stored with it: named analyses, and validation on mocks."""
