"""What a run writes about itself: its folder, events, metrics, console, dashboards and report."""
