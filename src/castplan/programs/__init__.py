"""What every captured model offers to the search and to the backends."""
