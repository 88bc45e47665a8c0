"""Rules on counters alone. Each finds when something was wrong; whether that cost the job time is judged later."""
