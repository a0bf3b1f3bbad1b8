"""What can be proven about shapes."""
