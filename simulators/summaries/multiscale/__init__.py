"""What the statistics on several scales share: filters, transforms, combinations of bins, and pixel sums."""
