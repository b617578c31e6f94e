"""Progress, trackers, profiling, the run record and the HTML report."""
