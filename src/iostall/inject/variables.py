"""Environment variables by which one of iostall's features tells another that it is active in the job."""

ISOLATION_VARIABLE = "_IOSTALL_ISOLATE"  # set in the runs of `iostall isolate`
