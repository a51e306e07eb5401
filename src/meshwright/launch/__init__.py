"""Starting the ranks, and telling the user once why they stopped."""
