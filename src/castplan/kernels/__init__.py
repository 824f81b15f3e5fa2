"""The ways to run a layer other than the op that the model wrote, one file a kernel."""
