"""What `xcanon.laws` exports."""
