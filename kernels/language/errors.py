"""What can go wrong while a model is traced. The pipeline adds the node's name and raises its own errors."""


class Unsupported(Exception):
    """The model asks for something that headrace, or this device, cannot do."""


class Invalid(ValueError):
    """Shapes, types or values do not fit together."""
