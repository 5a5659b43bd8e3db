"""Where arrays live: layouts of devices, logical axes, and several hosts."""
