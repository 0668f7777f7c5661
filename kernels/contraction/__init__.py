"""Matrix products and convolutions: a loader, a core and an epilogue."""
