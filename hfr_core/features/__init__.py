"""Features convert a face crop to a vector. Each kind is one module or subpackage."""
