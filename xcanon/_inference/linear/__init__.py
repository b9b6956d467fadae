"""The linear tests as they are called: arguments, the driver and the result."""
