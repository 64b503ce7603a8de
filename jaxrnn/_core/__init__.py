"""What every other part uses: checks of arguments, axes, masks and types."""
