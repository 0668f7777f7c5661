"""From a model file to kernel launches."""
