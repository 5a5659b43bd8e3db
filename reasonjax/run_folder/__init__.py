"""The files of a run, on a disk or in a bucket. Only the writing host uses these."""
