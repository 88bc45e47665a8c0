#!/bin/sh
# For slurm.conf's Epilog, where no agent runs as a service. Slurm has ended the job's own agent by now, so this flushes
# what the job left on the local disk. Put it before whatever wipes that disk. The node takes no new job meanwhile.
PATH=/usr/sbin:/usr/bin:/sbin:/bin
runuser -u "$SLURM_JOB_USER" -- "${IOSTALL:-/opt/iostall/bin/iostall}" checkpoint drain --timeout 5min ||
    logger -t iostall "job $SLURM_JOB_ID left a checkpoint that is not on shared storage"
exit 0 # or Slurm would drain the node
