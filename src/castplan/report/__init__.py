"""What a conversion found, as data and as text."""
