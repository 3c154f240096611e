"""What webhooks and mail share: choosing events, and being handed the new ones."""
