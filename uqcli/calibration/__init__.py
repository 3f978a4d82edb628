"""Temperature scaling, conformal prediction and rejection thresholds."""
