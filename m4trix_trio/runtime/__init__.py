"""What runs a network: planes, runs, mailboxes, writers, replies and readers."""
