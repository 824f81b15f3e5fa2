"""TVM's libraries, for this CPU or for ARM."""
