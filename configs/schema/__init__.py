"""What fleet, policy and key files may say."""
