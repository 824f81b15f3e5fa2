"""Working with torch: tensors, modules, samples, sizes and private API."""
