"""What every command needs: settings, flags, the device, torchrun and exit codes."""
