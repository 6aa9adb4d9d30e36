"""The outputs of nvidia-smi, other than CSV."""
