"""What an agent serves to elaunchctl."""
