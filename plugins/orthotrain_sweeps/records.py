"""The names of the small JSON files in a job's folder."""

CONFIG, RESULT = "config.json", "result.json"  # the run's own
JOB = "job.json"  # the settings that it was asked for, and its overrides
