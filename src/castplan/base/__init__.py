"""What every other layer needs. It never imports torch."""
