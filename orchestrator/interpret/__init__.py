"""Tension, covariant components and joint analyses, for stores and for other codes' chains. See docs/tension.md."""
