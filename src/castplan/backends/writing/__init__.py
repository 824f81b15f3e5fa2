"""What the backends share to write files and folders."""
