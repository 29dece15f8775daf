"""Progress, reports and trackers. They read runs and never change them."""
