"""Shear catalogues as surveys publish them, streamed onto a patch or the sphere."""
