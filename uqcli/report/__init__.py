"""Reports: their data, gates and baselines, renderers and figures."""
