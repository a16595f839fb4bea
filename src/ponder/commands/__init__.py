"""The public functions, one for each command. None imports torch until its input has been checked."""
