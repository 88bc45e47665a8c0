"""What `iostall run --stage` puts around the job's own calls."""
