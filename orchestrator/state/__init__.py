"""Typed read access to a store. Everything that is shown to a user is read through `reader`, which applies blinding."""
