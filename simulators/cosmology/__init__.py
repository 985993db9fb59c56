"""Distances, matter power spectra and Limber projection."""
