"""The maps of a user's simulator or a published suite, observed as those of a built-in model are."""
