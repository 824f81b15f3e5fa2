"""AOTInductor's packages."""
